"""The networks of xDEEP-MSI: patient features (M4), bias adversaries (M5) and the multitask classifier (M6)."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

MAX_STANDARD_SCORE = 5


def perceptron(*sizes: int, dropout: float = 0) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout))]
    return nn.Sequential(*layers[:-2])


class Standardise(nn.Module):
    """A missing value takes the reserved value 0, where the training patients' mean is."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return ((values - self.mean).nan_to_num(0) / self.scale).clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)


class PatientTransformer(nn.Module):
    """M4. It has no position encoding, so the order of the tiles means nothing to it.

    Each magnification weighs the same, or their mix would show how large the region was.
    """

    def __init__(self, width: int, heads: int, layers: int, queries: int, dropout: float) -> None:
        super().__init__()
        sizes: dict[str, Any] = {"d_model": width, "nhead": heads, "dim_feedforward": 2 * width, "dropout": dropout}
        sizes |= {"batch_first": True, "norm_first": True}
        # With an activation that it doesn't know, PyTorch skips a fast path that would read the weights as padding.
        sizes["activation"] = torch.relu
        self.encoder = nn.ModuleList(nn.TransformerEncoderLayer(**sizes) for _ in range(layers))
        self.decoder = nn.ModuleList(nn.TransformerDecoderLayer(**sizes) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.queries = nn.Embedding(queries, width)
        nn.init.normal_(self.queries.weight, std=0.3)

    def forward(self, tiles: torch.Tensor, magnifications: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        alike = (magnifications[:, :, None] == magnifications[:, None]) & ~padding[:, None]
        weights = ~padding / alike.sum(dim=2).clamp(min=1)
        bias = weights.log()
        decoded = self.queries(magnifications % self.queries.num_embeddings)
        # A query can single out the tiles of its own magnification only if they are marked with it.
        tiles = tiles + decoded
        for layer in self.encoder:
            tiles = layer(tiles, src_key_padding_mask=bias)
        tiles = self.norm(tiles)
        for layer in self.decoder:
            decoded = layer(decoded, tiles, tgt_key_padding_mask=bias, memory_key_padding_mask=bias)
        return (decoded * weights[..., None]).sum(dim=1) / weights.sum(dim=1, keepdim=True)


class XDeep(nn.Module):
    def __init__(
        self, features: int, clinical: int, tasks: int, width: int, dropout: float, feature_dropout: float,
        transformer: PatientTransformer | None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.tile_scale, self.clinical_scale = Standardise(features), Standardise(clinical)
        self.feature_dropout = nn.Dropout(feature_dropout)
        self.projection = nn.Linear(features, width)
        self.transformer, self.tasks = transformer, tasks
        self.classifier = perceptron(width + clinical, width + clinical, width, width // 2, tasks, dropout=dropout)

    def patient_features(
        self, tiles: torch.Tensor, magnifications: torch.Tensor, padding: torch.Tensor
    ) -> torch.Tensor:
        """`tiles` has a row for each place in the bags that isn't padding. A missing image is one row of NaN."""
        rows = self.projection(self.feature_dropout(self.tile_scale(tiles)))
        if self.transformer is not None:
            bags = rows.new_zeros(*padding.shape, rows.shape[1]).index_put((~padding,), rows)
            rows = self.transformer(bags, magnifications, padding)
        return nn.functional.layer_norm(rows.float(), rows.shape[1:])

    def forward(self, patient_features: torch.Tensor, clinical: torch.Tensor) -> torch.Tensor:
        """A logit for each task, which is all that a pair of softmax outputs holds."""
        return self.classifier(torch.cat([patient_features, self.clinical_scale(clinical)], dim=1)).float()


def masked_loss(logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each task's mean over the bags that have its label, so that the sum doesn't swing with the missing share."""
    known = ~labels.isnan()
    losses = nn.functional.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), reduction="none")
    return (losses * weights * known).sum(dim=0) / known.sum(dim=0).clamp(min=1)


def squared_correlation(predicted: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
    """Between each category's predicted and true indicator, averaged over the rows' categories."""
    truth = nn.functional.one_hot(categories, predicted.shape[1]).float()
    first, second = predicted - predicted.mean(dim=0), truth - truth.mean(dim=0)
    covariance, spread = (first * second).mean(dim=0), first.square().mean(dim=0) * second.square().mean(dim=0)
    return (covariance.square() / (spread + 1e-5)) @ truth.mean(dim=0)
