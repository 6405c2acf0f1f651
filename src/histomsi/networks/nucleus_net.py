"""HoVer-Net's branches on the first three stages of a ResNet18, with one light decoder for all of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import timm
import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torch.nn.functional import interpolate


def _convolve(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True))


class Merge(nn.Module):
    """Adds coarse maps to those of twice their resolution."""

    def __init__(self, coarse: int, fine: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.coarse = nn.Conv2d(coarse, outputs, 1, bias=False)
        self.fine = nn.Conv2d(fine, outputs, 1, bias=False)
        self.mix = nn.Sequential(*(_convolve(outputs, outputs) for _ in range(depth)))

    def forward(self, coarse: torch.Tensor, fine: torch.Tensor) -> torch.Tensor:
        return self.mix(interpolate(self.coarse(coarse), scale_factor=2.0) + self.fine(fine))


class NucleusNet(nn.Module):
    """From uint8 tiles (n, height, width, 3), with sides that 32 divides, to maps at half their resolution.

    The maps are: nucleus (a logit), horizontal and vertical distance, depth within the nucleus (a logit), and a logit
    for each type.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, n_types: int, resnet: Any = None) -> None:
        super().__init__()
        resnet = resnet or timm.create_model("resnet18", num_classes=0)
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1), persistent=False)
        self.backbone = nn.ModuleList(
            [
                nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1),
                nn.Sequential(resnet.maxpool, resnet.layer1),
                resnet.layer2,
                resnet.layer3,
            ]
        )
        # A nucleus's type depends on the tissue round it, which is wider than the backbone sees.
        self.context = nn.Sequential(_convolve(256, 160, stride=2), _convolve(160, 160), nn.Dropout2d(0.2))
        self.decoder = nn.ModuleList([Merge(160, 256, 160, 1), Merge(160, 128, 96, 2), Merge(96, 64, 64, 2)])
        self.outlines = Merge(64, 64, 32, 1)
        self.shapes = nn.Conv2d(32, 4, 3, padding=1)
        self.typing = Merge(96, 64, 32, 1)
        self.types = nn.Conv2d(32, n_types, 1)

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        stages = [(tiles.permute(0, 3, 1, 2).float() - self.mean) / self.std]
        for stage in self.backbone:
            stages.append(stage(stages[-1]))
        decoded = [self.context(stages[-1])]
        for merge in self.decoder:
            decoded.append(merge(decoded[-1], stages.pop()))
        shapes = self.shapes(self.outlines(decoded[-1], stages.pop()))
        types = interpolate(self.types(self.typing(decoded[-2], decoded[-1])), scale_factor=2.0)
        return torch.cat([shapes, types], dim=1)


class NucleusMaps(nn.Module):
    """The network as the runtime takes it: probabilities in place of logits, pixel by pixel, in a row for each tile."""

    def __init__(self, net: NucleusNet) -> None:
        super().__init__()
        self.net = net

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        maps = self.net(tiles).permute(0, 2, 3, 1)
        parts = maps[..., :1].sigmoid(), maps[..., 1:3], maps[..., 3:4].sigmoid(), maps[..., 4:].softmax(-1)
        return torch.cat(parts, dim=-1).flatten(1)


def trained_network(weights: Mapping[str, np.ndarray], n_types: int) -> NucleusMaps:
    net = NucleusNet(n_types)
    net.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return NucleusMaps(net).eval()
