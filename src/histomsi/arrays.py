"""Named arrays with a JSON header and a checksum, in one safetensors file.

The model file, the store and the cache of compiled networks are all written this way.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from histomsi.files import write_bytes


@dataclass(frozen=True)
class Arrays:
    arrays: Mapping[str, np.ndarray]
    header: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def under(self, prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}

    def numbered(self, prefix: str) -> list[dict[str, np.ndarray]]:
        """The arrays under `prefix`0., `prefix`1. and so on."""
        return list(takewhile(bool, (self.under(f"{prefix}{number}.") for number in count())))

    def save(self, path: Path) -> None:
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        header = json.dumps(self.header, allow_nan=False)
        metadata = {"histomsi": header, "crc32": _checksum(arrays, header)}
        write_bytes(path, safetensors.numpy.save(arrays, metadata))

    @classmethod
    def load(cls, path: Path) -> "Arrays | None":
        """None if the file is absent, damaged or not ours."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if "histomsi" not in metadata:
                    return None
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        except (OSError, safetensors.SafetensorError):
            return None
        if _checksum(arrays, metadata["histomsi"]) != metadata.get("crc32"):
            return None
        return cls(arrays, json.loads(metadata["histomsi"]))


def load_or_make(
    path: Path, make: Callable[[], Arrays], is_stale: Callable[[Arrays], bool] = lambda _: False
) -> Arrays:
    if (found := Arrays.load(path)) is None or is_stale(found):
        found = make()
        found.save(path)
    return found


def prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {prefix + name: array for name, array in arrays.items()}


def digest(*parts: object) -> str:
    """A short key for JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def array_digest(arrays: Mapping[str, np.ndarray]) -> str:
    return digest(
        {name: hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for name, array in arrays.items()}
    )


def _checksum(arrays: Mapping[str, np.ndarray], header: str) -> str:
    checksum = zlib.crc32(header.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(array.ravel().data, zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum))
    return f"{checksum:08x}"
