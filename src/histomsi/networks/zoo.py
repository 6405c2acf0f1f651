"""Tile classifiers that others published: TIAToolbox's, and those of the WSInfer zoo.

Each keeps its own scale, colours and class order, since weights run without them give confident nonsense.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from histomsi.arrays import digest
from histomsi.errors import InputError
from histomsi.networks.weight_files import CONFIG, SAFETENSORS, checksum, fetch, read_json
from histomsi.runtime.network import Network
from histomsi.slides.slide import resized
from histomsi.slides.synthetic import probe_tiles

if TYPE_CHECKING:
    import torch

TIATOOLBOX = "TIACentre/TIAToolbox_pretrained_weights"
WSINFER = {"wsinfer-kather100k": "kaczmarj/colorectal-tiatoolbox-resnet50.kather100k"}
UNSTATED = "not stated by its makers"


@dataclass(frozen=True)
class TileClassifier:
    name: str  # as a model file keeps it: a row's name, with @ and a path if it isn't downloaded
    architecture: str
    classes: tuple[str, ...]
    field_um: float
    pixels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    licence: str
    target: str = ""  # for a model of patients, whose second class is the positive one
    file: Path | None = None

    @property
    def identity(self) -> str:
        assert self.file
        return digest(checksum(self.file), self.architecture, self.classes, self.pixels, self.mean, self.std)

    def network(self) -> Network:
        """It gives each class's logit."""

        def build() -> "torch.nn.Module":
            from histomsi.networks.zoo_modules import build_classifier

            return build_classifier(self)

        def probes() -> np.ndarray:
            return np.stack([resized(tile, self.pixels, self.pixels) for tile in probe_tiles()])

        return Network(self.name.partition("@")[0], self.identity, build, probes)


def _idars(
    name: str, classes: tuple[str, str], field_um: float = 224, pixels: int = 224, target: str = ""
) -> TileClassifier:
    return TileClassifier(
        name, name.partition("-")[0], classes, field_um, pixels, (0.5,) * 3, (0.1,) * 3, UNSTATED, target
    )


_KATHER_CLASSES = ("BACK", "NORM", "DEB", "TUM", "ADI", "MUC", "MUS", "STR", "LYM")
ROWS = {
    row.name: row
    for row in (
        _idars("resnet34-idars-msi", ("MSS", "MSI-H"), target="msi"),
        _idars("resnet34-idars-hm", ("low", "high"), target="hypermutated"),
        _idars("resnet34-idars-cin", ("GS", "CIN"), target="cin"),
        _idars("resnet34-idars-cimp", ("CIMP-L", "CIMP-H"), target="cimp"),
        _idars("resnet34-idars-braf", ("WT", "MUT"), target="braf"),
        _idars("resnet34-idars-tp53", ("WT", "MUT"), target="tp53"),
        _idars("resnet18-idars-tumour", ("non-tumour", "tumour"), 256, 512),
        *(
            TileClassifier(f"{net}-kather100k", net, _KATHER_CLASSES, 112, 224, (0,) * 3, (1,) * 3, "CC-BY-4.0")
            for net in ("resnet18", "resnet34", "resnet50")
        ),
    )
}


def is_classifier(given: str) -> bool:
    """Whether it is NAME, NAME@PATH or a .pth file, rather than a file that histomsi wrote."""
    return given.partition("@")[0].lower() in {*ROWS, *WSINFER, "wsinfer"} or given.lower().endswith(".pth")


def find_classifier(given: str) -> TileClassifier:
    """With its weights, which are downloaded if no path is given."""
    name, _, place = given.partition("@")
    if name.lower() not in {*ROWS, *WSINFER, "wsinfer"}:
        name, place = Path(given).stem, given
    name, path = name.lower(), Path(place).expanduser().absolute()
    if name in {*WSINFER, "wsinfer"}:
        source = str(path) if place and (name in WSINFER or path.is_dir()) else place or WSINFER.get(name, "")
        return _from_wsinfer(name if source == WSINFER.get(name) else f"{name}@{source}", source)
    if name not in ROWS:
        raise InputError(f"Nothing says what {given} holds. Give it as NAME@FILE, with one of {', '.join(ROWS)}.")
    if not place:
        return replace(ROWS[name], file=fetch(TIATOOLBOX, [f"{name}.pth"], offline=f"give the file as {name}@FILE"))
    if not path.is_file():
        raise InputError(f"There is no file {place}.")
    return replace(ROWS[name], name=f"{name}@{path}", file=path)


def _from_wsinfer(name: str, source: str) -> TileClassifier:
    if not source:
        raise InputError("Give a model of the WSInfer zoo as wsinfer@FOLDER, or wsinfer@ and its Hugging Face id.")
    offline = "give its folder as wsinfer@FOLDER"
    config = read_json(fetch(source, [CONFIG], offline=offline))
    try:
        steps = {step["name"]: step.get("arguments") or {} for step in config["transform"]}
        colours, side = steps.get("Normalize", {"mean": (0,) * 3, "std": (1,) * 3}), config["patch_size_pixels"]
        if unknown := set(steps) - {"Resize", "ToTensor", "Normalize"}:
            raise InputError(f"{source} prepares its tiles with {', '.join(unknown)}, which histomsi can't do.")
        scale = float(side * config["spacing_um_px"]), int(steps.get("Resize", {"size": side})["size"])
        described = str(config["architecture"]), tuple(config["class_names"]), *scale
        row = TileClassifier(name, *described, tuple(colours["mean"]), tuple(colours["std"]), "on its model page")
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"The {CONFIG} of {source} isn't that of a model of the WSInfer zoo.") from error
    return replace(row, file=fetch(source, [SAFETENSORS], offline=offline))
