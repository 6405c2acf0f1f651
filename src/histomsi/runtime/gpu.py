"""Networks on CUDA or Apple's GPU, through PyTorch."""

import threading
from collections.abc import Callable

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
        self.hardware = digest(name, torch.__version__)

    def lower_precisions(self) -> list[Precision]:
        return ["fp16"]

    def load(self, precision: Precision) -> Callable[[np.ndarray], np.ndarray]:
        module = self._network.build().to(self._device)
        lock = threading.Lock()

        def run(tiles: np.ndarray) -> np.ndarray:
            half = torch.autocast(self._device.type, torch.float16, enabled=precision == "fp16")
            # cuDNN would otherwise round fp32 convolutions to TF32.
            with lock, torch.inference_mode(), half, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return module(torch.from_numpy(tiles).to(self._device)).float().cpu().numpy()

        return run
