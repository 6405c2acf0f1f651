"""The tile classifier's head and the loss of IDaRS."""

import math

import torch
from torch import nn

# What the reverse cross entropy takes for log 0, as in Wang et al. 2019, who clip the labels at 1e-4.
LOG_ZERO = math.log(1e-4)
WHITENED_DIRECTIONS = 128


def symmetric_cross_entropy(logits: torch.Tensor, labels: torch.Tensor, alpha: float, beta: float) -> torch.Tensor:
    """For each tile, given the log odds of the positive class."""
    towards_truth = logits * (2 * labels - 1)
    return -alpha * nn.functional.logsigmoid(towards_truth) - beta * LOG_ZERO * torch.sigmoid(-towards_truth)


class TileHead(nn.Module):
    """A linear classifier that learns in standardised, and perhaps whitened, coordinates.

    Without whitening, a few strong directions of frozen features, such as the stain's, take all of its steps.
    """

    mean: torch.Tensor
    scale: torch.Tensor
    directions: torch.Tensor
    damping: torch.Tensor

    def __init__(self, sample: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor, shrinkage: float) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros_like(mean)), nn.Parameter(mean.new_zeros(()))
        _, strengths, directions = torch.svd_lowrank((sample - mean) / scale, min(WHITENED_DIRECTIONS, *sample.shape))
        damping = 1 - (1 + strengths.square() / len(sample) / shrinkage).rsqrt() if shrinkage else 0 * strengths
        # With whitening, a step moves the log odds about as far for any number of features.
        scale = scale * len(mean) ** 0.5 if shrinkage else scale
        for name, buffer in {"mean": mean, "scale": scale, "directions": directions, "damping": damping}.items():
            self.register_buffer(name, buffer)

    def plain(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Its weights and offset on the features as they come."""
        weights = (self.weight - self.directions @ (self.damping * (self.weight @ self.directions))) / self.scale
        return weights, self.bias - self.mean @ weights

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        weights, offset = self.plain()
        return features @ weights + offset
