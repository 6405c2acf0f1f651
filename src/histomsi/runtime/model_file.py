"""The model file: arrays and a JSON description, in safetensors. Loading one runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from histomsi import __version__
from histomsi.arrays import Arrays
from histomsi.errors import InputError

FORMAT_VERSION = 2


def write_model_file(path: Path, kind: str, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    Arrays(arrays, {"format": FORMAT_VERSION, "kind": kind, "written_by": __version__, **description}).save(path)


def read_model_file(path: Path, kind: str) -> Arrays:
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    contents = Arrays.load(path)
    if contents is None or "format" not in contents.header:
        raise InputError(f"{path} is damaged or isn't a histomsi model. Give the model.safetensors that train wrote.")
    if contents.header["format"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by histomsi {contents.header['written_by']}. Upgrade to open it.")
    if contents.header["kind"] != kind:
        raise InputError(f"{path} holds a {contents.header['kind']}, and a {kind} is needed here.")
    return contents
