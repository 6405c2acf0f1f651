"""How a slide becomes features. A model file keeps this, so that new slides are treated as its own were."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from histomsi.slides.stain import StainMethod
from histomsi.slides.tissue import KEEP_ALL, parse_keep


class Preprocessing(BaseModel, frozen=True, extra="forbid", defer_build=True):
    field_um: float = Field(256, ge=16, le=4096)
    keep: Annotated[tuple[str, ...], BeforeValidator(parse_keep)] = ("TUM",)
    stain: StainMethod = "macenko"
    encoder: str = "dinov2-small-mid"
    min_tiles: int = Field(10, ge=0)  # tumour tiles that a slide needs

    @property
    def filters(self) -> bool:
        return self.keep != KEEP_ALL
