"""A tissue classifier that a user trained (M2 of xDEEP-MSI), and its file."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from histomsi.arrays import Arrays, array_digest, digest, prefixed
from histomsi.runtime.model_file import read_model_file, write_model_file

if TYPE_CHECKING:
    from histomsi.networks.modules import TileEncoder

KIND = "tissue classifier"
FILE_NAME = "filter.safetensors"


@dataclass(frozen=True)
class TissueClassifier:
    classes: tuple[str, ...]
    field_um: float
    encoder: str
    encoder_identity: str
    tuned: Mapping[str, np.ndarray]  # the encoder's weights that were changed
    weights: np.ndarray  # features × classes
    bias: np.ndarray

    @cached_property
    def identity(self) -> str:
        stored = self.to_arrays()
        return digest(stored.header, array_digest(stored.arrays))

    def build(self) -> "TileEncoder":
        """Its encoder, from which a patient model's can start."""
        from histomsi.networks.encoders import require_same_encoder
        from histomsi.networks.tuning import tuned_encoder

        require_same_encoder(self.encoder, self.encoder_identity)
        return tuned_encoder(self.encoder, self.tuned)

    def to_arrays(self) -> Arrays:
        header = {name: getattr(self, name) for name in ("classes", "field_um", "encoder", "encoder_identity")}
        return Arrays({"weights": self.weights, "bias": self.bias} | prefixed("tuned.", self.tuned), header)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> Self:
        described = tuple(header["classes"]), header["field_um"], header["encoder"], header["encoder_identity"]
        return cls(*described, Arrays(arrays).under("tuned."), arrays["weights"], arrays["bias"])

    def save(self, path: Path) -> None:
        stored = self.to_arrays()
        write_model_file(path, KIND, stored.header, stored.arrays)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        path = Path(path).expanduser()
        stored = read_model_file(path / FILE_NAME if path.is_dir() else path, KIND)
        return cls.from_arrays(stored.arrays, stored.header)


def is_tissue_classifier(path: Path) -> bool:
    return (path / FILE_NAME).is_file() if path.is_dir() else path.suffix == ".safetensors"
