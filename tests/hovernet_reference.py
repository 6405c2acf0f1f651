"""What TIAToolbox's own HoVer-Net gives with seeded random weights, at an eighth of its width.

To make cells/hovernet_reference.npz again, run this file with a Python that has TIAToolbox.
"""

import json
from pathlib import Path

import cv2
import numpy as np
import torch

REFERENCE = Path(__file__).parent / "cells" / "hovernet_reference.npz"
MODES = {"fast": (6, 256), "original": (5, 270)}  # the types, with the background, and the input's width


def random_weights(shapes):
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        if len(shape) == 4:
            values = rng.normal(0, (1.6 / np.prod(shape[1:])) ** 0.5, shape)
        elif len(shape) == 1:
            values = rng.uniform(0.8, 1.2, shape) if name.endswith(("weight", "var")) else rng.normal(0, 0.1, shape)
        else:
            values = np.ones(shape)
        weights[name] = torch.tensor(values, dtype=torch.float32)
    return weights


def patch(side):
    return np.random.default_rng(1).integers(256, size=(1, side, side, 3), dtype=np.uint8)


def touching_discs():
    """Noisy nucleus and distance maps."""
    rng, maps = np.random.default_rng(2), np.zeros((120, 140, 3), np.float32)
    y, x = np.mgrid[:120, :140]
    for left, top, radius in rng.integers((0, 0, 1), (140, 120, 14), (40, 3)):
        disc = np.hypot(x - left, y - top) <= radius
        maps[disc] = np.dstack([disc, (x - left) / radius, (y - top) / radius])[disc]
    return cv2.GaussianBlur(maps + rng.normal(0, 0.1, maps.shape).astype(np.float32), (3, 3), 0)


def main():
    from tiatoolbox.models.architecture.hovernet import HoVerNet

    maps = touching_discs()
    stored = {"labels": HoVerNet._proc_np_hv(maps[..., :1], maps[..., 1:]).astype(np.uint8)}
    for mode, (types, side) in MODES.items():
        net = HoVerNet(num_types=types, mode=mode).eval()
        tensors = net.state_dict(keep_vars=True)
        shapes = {name: [size // 8 if size >= 32 else size for size in part.shape] for name, part in tensors.items()}
        for name, part in random_weights(shapes).items():
            tensors[name].data = part
        with torch.inference_mode():
            branches = net(torch.tensor(patch(side)).permute(0, 3, 1, 2).float())
        stored[f"{mode}_shapes"] = json.dumps(shapes).encode()
        stored |= {f"{mode}_{name}": output[0, :, ::9, ::9].numpy() for name, output in branches.items()}
    np.savez_compressed(REFERENCE, **stored)


if __name__ == "__main__":
    main()
