"""An encoder's files, in a local folder or from huggingface.co. No code is ever fetched or run."""

import hashlib
import json
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histomsi.arrays import Arrays, digest, load_or_make
from histomsi.errors import InputError
from histomsi.runtime.runner import cache_folder

log = logging.getLogger("histomsi")

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
SAFETENSORS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHT_NAMES = (SAFETENSORS, SHARD_INDEX, "pytorch_model.bin")  # in the order that transformers prefers
USE_STARTER = "use the encoder dinov2-small, which ships with histomsi"
_ASKING_HUB = threading.Lock()


@dataclass(frozen=True)
class WeightFiles:
    weights: list[Path]
    settings: dict[str, Path]  # CONFIG and PREPROCESSOR, where they are used

    @classmethod
    def find(cls, source: str, *, with_config: bool, gated: bool = False) -> "WeightFiles":
        """`source` is a Hugging Face id, or an absolute folder. What was downloaded once is used from then on."""
        settings = {}
        if with_config:  # first, so that a model that can't be used is refused before its weights are downloaded
            settings[CONFIG] = fetch(source, [CONFIG], gated=gated)
            if _needs_transformers(source, read_json(settings[CONFIG])):
                settings[PREPROCESSOR] = fetch(source, [PREPROCESSOR], gated=gated)
        weights = [fetch(source, WEIGHT_NAMES, gated=gated)]
        if weights[0].name == SHARD_INDEX:
            shards = sorted({Path(str(name)).name for name in read_json(weights[0]).get("weight_map", {}).values()})
            weights = [fetch(source, [shard], gated=gated) for shard in shards]
        if len({path.parent for path in [*weights, *settings.values()]}) != 1:
            raise InputError(f"The files of {source} aren't of one version. Run: hf download {source}")
        return cls(weights, settings)

    @property
    def folder(self) -> Path:
        return self.weights[0].parent

    @property
    def identity(self) -> str:
        return digest([checksum(path) for path in self.weights], {name: self.read(name) for name in self.settings})

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.settings[name]) if name in self.settings else {}


def fetch(source: str, names: Sequence[str], *, gated: bool = False, offline: str = USE_STARTER) -> Path:
    """The first of these files that the source has. `offline` is the remedy for a machine with no network."""
    if Path(source).is_absolute():
        if found := [Path(source, name) for name in names if Path(source, name).is_file()]:
            return found[0]
        raise InputError(
            f"There is no {' or '.join(names)} in {source}. A model's folder holds its files as they are on "
            "huggingface.co."
        )
    import huggingface_hub
    from huggingface_hub import errors

    for name in names:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(source, name), str):
            return Path(cached)
    log.info("Downloading %s of %s from huggingface.co (first run only)", names[0], source)
    failure: Exception | None = None
    for name in names:
        try:
            with _without_telemetry():
                return Path(huggingface_hub.hf_hub_download(source, name))
        except errors.GatedRepoError as error:
            raise InputError(f"{source} is gated. {_how_to_get_access(source)}") from error
        except errors.RepositoryNotFoundError as error:
            advice = _how_to_get_access(source) if gated else "Check the id. If it is private, run `hf auth login`."
            raise InputError(
                f"There is no folder {source}, and huggingface.co shows no such model. {advice}"
            ) from error
        except errors.RemoteEntryNotFoundError:
            continue
        except OSError as error:
            failure = error
    if failure is None:
        raise InputError(f"{source} has no {' or '.join(names)}, so it isn't a timm or transformers image model.")
    raise InputError(
        f"{source} couldn't be downloaded from huggingface.co. Connect once, or {offline}."
        + (f" It is also gated. {_how_to_get_access(source)}" if gated else "")
    ) from failure


def checksum(path: Path) -> str:
    """Its SHA-256, remembered until the file is touched, since a large network's takes many seconds."""

    def measure() -> Arrays:
        with path.open("rb") as file:
            return Arrays({}, {"sha256": hashlib.file_digest(file, "sha256").hexdigest()})

    status = path.stat()
    key = digest(str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return load_or_make(cache_folder() / "checksums" / key, measure).header["sha256"]


def _needs_transformers(source: str, config: dict[str, Any]) -> bool:
    if "auto_map" in config:
        raise InputError(
            f"{source} needs its makers' own Python code, and histomsi runs none. Extract its features with STAMP "
            "or TRIDENT, and give those as INPUT."
        )
    if "architecture" not in config and "model_type" not in config:
        raise InputError(
            f"The {CONFIG} of {source} isn't timm's or transformers'. If it is a copy of an encoder that "
            "`histomsi encoders` lists, give it as NAME@FOLDER."
        )
    return "architecture" not in config


def _how_to_get_access(source: str) -> str:
    return (
        f"Sign in at https://huggingface.co/{source} and accept its terms. When access is granted, run "
        "`hf auth login`, or set HF_TOKEN to a token that may read gated repositories."
    )


def read_json(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    raise InputError(f"{path} is damaged. Delete it, and download it again.")


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """Otherwise a request tells the hub which libraries are installed."""
    from huggingface_hub import constants

    with _ASKING_HUB:
        before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = before
