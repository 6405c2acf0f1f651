"""M5: an adversary for each bias, and the dependence that is left.

Only negative patients take part, so that what differs between the classes survives, even where a site has more
positives than the others.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from histomsi.networks.xdeep import perceptron, squared_correlation
from histomsi.stats.dependence import FEWEST_ROWS, squared_distance_correlation

PATIENT = "patient"
LEAST_WIDTH = 64
MOST_MEASURED_ROWS = 512


class Adversaries(nn.Module):
    def __init__(self, biases: Mapping[str, np.ndarray], width: int) -> None:
        """`biases` has each patient's category, or -1 for those who take no part."""
        super().__init__()
        self.biases = {name: codes for name, codes in biases.items() if len(np.unique(codes[codes >= 0])) > 1}
        hidden = max(width, LEAST_WIDTH)
        self.heads = nn.ModuleList(perceptron(width, hidden, hidden, codes.max() + 1) for codes in self.biases.values())

    def loss(self, features: torch.Tensor, patients: np.ndarray, *, fooling: bool) -> torch.Tensor:
        """The adversaries' own loss, or that of the network which tries to leave them nothing to go on."""
        total = features.new_zeros(())
        for head, codes in zip(self.heads, self.biases.values(), strict=True):
            if len(rows := np.flatnonzero(codes[patients] >= 0)) >= FEWEST_ROWS:
                predicted, truth = (
                    head(features[rows]).float(),
                    torch.as_tensor(codes[patients[rows]]).to(features.device),
                )
                measure = squared_correlation if fooling else nn.functional.cross_entropy
                total = total + measure(predicted, truth)
        return total


def dependence(features: np.ndarray, codes: np.ndarray) -> float:
    """The squared distance correlation with a category, over the rows that have one."""
    rows = np.flatnonzero(codes >= 0)[:MOST_MEASURED_ROWS]
    return squared_distance_correlation(features[rows], codes[rows, None] == np.unique(codes[rows]))
