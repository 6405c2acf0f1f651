"""Encoders whose weights others publish, such as pathology's foundation models.

Their checksums aren't known in advance, so each one's identity follows the files that it loads.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from histomsi.arrays import digest
from histomsi.networks.weight_files import WeightFiles

if TYPE_CHECKING:
    from histomsi.networks.modules import TileEncoder

Colours = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and deviation of red, green and blue, from 0 to 1
Pooling = Literal["own", "class", "class+mean"]

IMAGENET: Colours = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES: Colours = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
BIOPTIMUS: Colours = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
LUNIT: Colours = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
NO_DERIVATIVES = "CC-BY-NC-ND-4.0"
NON_COMMERCIAL = "Non-commercial"


@dataclass(frozen=True)
class Facts:
    million_parameters: int
    features: int
    licence: str
    gated: bool = False


@dataclass(frozen=True)
class PublishedEncoder:
    source: str  # a Hugging Face id, or an absolute folder
    facts: Facts | None = None
    architecture: str | None = None  # timm's name for it; otherwise config.json says
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for timm, with `swiglu` for a gated MLP
    colours: Colours | None = None  # otherwise its files say
    pooling: Pooling = "own"

    def files(self) -> WeightFiles:
        gated = bool(self.facts and self.facts.gated)
        return WeightFiles.find(self.source, with_config=self.architecture is None, gated=gated)

    @property
    def identity(self) -> str:
        """Needs the weights, and downloads them if they aren't here."""
        return digest(self.files().identity, self.architecture, self.arguments, self.colours, self.pooling)

    def build(self) -> "TileEncoder":
        from histomsi.networks.published_modules import build_published

        return build_published(self)


def _vit(
    source: str, facts: Facts, architecture: str, colours: Colours, pooling: Pooling = "class", **arguments: Any
) -> PublishedEncoder:
    return PublishedEncoder(source, facts, architecture, {"img_size": 224} | arguments, colours, pooling)


def _kaiko(architecture: str, millions: int, features: int, **arguments: Any) -> PublishedEncoder:
    source = f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms"
    return _vit(source, Facts(millions, features, NON_COMMERCIAL), architecture, HALVES, **arguments)


_gated = partial(Facts, licence=NO_DERIVATIVES, gated=True)
_h_optimus = partial(_vit, architecture="vit_giant_patch14_reg4_dinov2", colours=BIOPTIMUS)

PUBLISHED = {
    "uni": _vit("MahmoodLab/UNI", _gated(303, 1024), "vit_large_patch16_224", IMAGENET, init_values=1e-5),
    "uni2": _vit(
        "MahmoodLab/UNI2-h",
        _gated(681, 1536),
        "vit_giant_patch14_224",
        IMAGENET,
        embed_dim=1536,
        depth=24,
        num_heads=24,
        mlp_ratio=5.33334,
        init_values=1e-5,
        reg_tokens=8,
        no_embed_class=True,
        swiglu=True,
    ),
    "virchow2": _vit(
        "paige-ai/Virchow2",
        _gated(631, 2560),
        "vit_huge_patch14_224",
        IMAGENET,
        "class+mean",
        mlp_ratio=5.3375,
        init_values=1e-5,
        reg_tokens=4,
        swiglu=True,
    ),
    "h-optimus-0": _h_optimus("bioptimus/H-optimus-0", Facts(1135, 1536, "Apache-2.0", gated=True)),
    "h-optimus-1": _h_optimus("bioptimus/H-optimus-1", _gated(1135, 1536)),
    "h0-mini": PublishedEncoder("bioptimus/H0-mini", _gated(86, 768), arguments={"swiglu": True}, pooling="class"),
    "prov-gigapath": _vit(
        "prov-gigapath/prov-gigapath",
        Facts(1135, 1536, "Apache-2.0, with non-commercial terms", gated=True),
        "vit_giant_patch14_dinov2",
        IMAGENET,
        patch_size=16,
    ),
    "phikon": PublishedEncoder("owkin/phikon", Facts(86, 768, NON_COMMERCIAL), colours=IMAGENET, pooling="class"),
    "phikon-v2": PublishedEncoder(
        "owkin/phikon-v2", Facts(303, 1024, NON_COMMERCIAL), colours=IMAGENET, pooling="class"
    ),
    "midnight": PublishedEncoder("kaiko-ai/midnight", Facts(1136, 3072, "MIT"), colours=HALVES, pooling="class+mean"),
    "kaiko-s16": _kaiko("vit_small_patch16_224", 22, 384),
    "kaiko-s8": _kaiko("vit_small_patch8_224", 22, 384),
    "kaiko-b16": _kaiko("vit_base_patch16_224", 86, 768),
    "kaiko-b8": _kaiko("vit_base_patch8_224", 86, 768),
    "kaiko-l14": _kaiko("vit_large_patch14_reg4_dinov2", 304, 1024, img_size=518),
    "lunit": _vit(
        "1aurent/vit_small_patch8_224.lunit_dino", Facts(22, 384, NON_COMMERCIAL), "vit_small_patch8_224", LUNIT
    ),
}
