"""The table of tile encoders. A row is never changed, because models and stores name it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from histomsi.arrays import Arrays, digest
from histomsi.errors import InputError
from histomsi.runtime.network import Network
from histomsi.slides.synthetic import probe_tiles

if TYPE_CHECKING:
    from histomsi.networks.modules import TileEncoder

WEIGHTS = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class Checkpoint:
    architecture: str  # timm's name for it
    source: str  # a Hugging Face id, or a file that ships in the package
    sha256: str


@dataclass(frozen=True)
class Encoder:
    checkpoint: Checkpoint
    # Transformer blocks whose class token and mean patch token are joined. Empty for the network's own output.
    blocks: tuple[int, ...] = ()
    with_maxima: bool = False  # a ResNet's maxima follow its means

    @property
    def identity(self) -> str:
        return digest(self.checkpoint.sha256, self.checkpoint.architecture, self.blocks, *["max"] * self.with_maxima)

    def build(self) -> "TileEncoder":
        from histomsi.networks.modules import build_encoder

        return build_encoder(self)


DINOV2_SMALL = Checkpoint(
    "vit_small_patch14_dinov2",
    "dinov2-small.safetensors",
    "2244005fb0f891e9b9e5d5606e7741ff53c147434284fc817d4d3c9fc0a4f858",
)
RESNET18 = Checkpoint(
    "resnet18", "timm/resnet18.a1_in1k", "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
)
RESNET34 = Checkpoint(
    "resnet34", "timm/resnet34.a1_in1k", "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2"
)

ENCODERS = {
    "resnet18": Encoder(RESNET18),
    "resnet34": Encoder(RESNET34),
    "resnet34-avgmax": Encoder(RESNET34, with_maxima=True),
    "dinov2-small": Encoder(DINOV2_SMALL),
    # The last blocks describe everyday objects. The middle ones keep more of a tissue's texture.
    "dinov2-small-mid": Encoder(DINOV2_SMALL, blocks=(8, 10)),
}


def find_encoder(name: str) -> Encoder:
    if name not in ENCODERS:
        raise InputError(f"There is no encoder {name!r}. Choose one of {', '.join(ENCODERS)}.")
    return ENCODERS[name]


def encoder_network(name: str) -> Network:
    encoder = find_encoder(name)
    activations = Arrays.load(activations_file(name))
    key = digest(encoder.identity, activations and activations["tops"].tolist())
    return Network(name, key, encoder.build, probe_tiles, activations)


def activations_file(name: str) -> Path:
    return WEIGHTS / f"{name}-int8.safetensors"
