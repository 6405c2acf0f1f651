"""Networks on CUDA or Apple's GPU, and large ones on a CPU, through PyTorch."""

import threading
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from histomsi.arrays import digest
from histomsi.errors import InputError
from histomsi.runtime.network import Network, Precision


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InputError(f"PyTorch can't use the device {name!r} on this machine. Use --device cpu.") from error


class GpuBackend:
    def __init__(self, network: Network, device: str) -> None:
        self._device = usable_device(device)
        self._network = network
        name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else device
        name += torch.backends.cpu.get_cpu_capability() if self._device.type == "cpu" else ""
        self.hardware = digest(name, torch.__version__)

    def lower_precisions(self) -> list[Precision]:
        if self._device.type != "cpu":
            return ["fp16"]
        return ["bf16"] if torch.cpu._is_avx512_bf16_supported() else []  # emulated, it is many times slower

    @cached_property
    def _module(self) -> torch.nn.Module:
        return self._network.build().to(self._device)

    def load(self, precision: Precision) -> Callable[[np.ndarray], np.ndarray]:
        module, lock = self._module, threading.Lock()
        lower = torch.bfloat16 if self._device.type == "cpu" else torch.float16

        def run(tiles: np.ndarray) -> np.ndarray:
            half = torch.autocast(self._device.type, lower, enabled=precision != "fp32", cache_enabled=False)
            # cuDNN would otherwise round fp32 convolutions to TF32.
            with lock, torch.inference_mode(), half, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return module(torch.from_numpy(tiles).to(self._device)).float().cpu().numpy()

        return run
