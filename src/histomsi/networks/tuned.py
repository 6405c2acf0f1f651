"""Tuned encoders and trunks as the runtime takes them. Nothing here loads PyTorch until one must be compiled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from histomsi.arrays import array_digest, digest
from histomsi.networks.encoders import encoder_network, find_encoder
from histomsi.runtime.network import Network

if TYPE_CHECKING:
    import torch


def tuned_network(name: str, tunings: Sequence[Mapping[str, np.ndarray]]) -> Network:
    if not tunings:
        return encoder_network(name)

    def build() -> "torch.nn.Module":
        from histomsi.networks.tuning import SideBySide

        return SideBySide(name, tunings).eval()

    key = digest(find_encoder(name).identity, *map(array_digest, tunings))
    return replace(encoder_network(name), name="tuned-encoder", key=key, build=build, activations=None)


def trunk_network(name: str) -> Network:
    def build() -> "torch.nn.Module":
        from histomsi.networks.tuning import Trunk

        return Trunk(name).eval()

    key = digest(find_encoder(name).identity, "trunk")
    return replace(encoder_network(name), name="encoder-trunk", key=key, build=build, activations=None)
