"""The device that trains a network, and the half precision that it is fast at."""

import torch

from histomsi.runtime.gpu import usable_device
from histomsi.runtime.runner import Compute


def training_device(compute: Compute) -> tuple[torch.device, torch.dtype | None]:
    """Only bf16 is used: it has the range of fp32, so no loss needs scaling."""
    # Apple's GPU lacks some of what training needs, so it isn't chosen unasked.
    device = usable_device(
        "cpu" if (compute.device, compute.chosen_device) == ("auto", "mps") else compute.chosen_device
    )
    torch.set_num_threads(min(compute.threads, torch.get_num_threads()) if compute.workers is None else compute.threads)
    is_fast = {
        "cuda": lambda: torch.cuda.is_bf16_supported(including_emulation=False),
        "cpu": torch.cpu._is_avx512_bf16_supported,
    }.get(device.type, bool)
    return device, torch.bfloat16 if compute.precision != "fp32" and is_fast() else None
