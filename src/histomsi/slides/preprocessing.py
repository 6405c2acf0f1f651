"""How a slide becomes features. A model file keeps this, so that new slides are treated as its own were."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from histomsi.settings import AsList
from histomsi.slides.augment import Augmentation
from histomsi.slides.stain import REFERENCES, StainMethod, Stains
from histomsi.slides.tissue import KEEP_ALL, parse_keep

USUAL_FIELD_UM = 256.0

Fields = Annotated[
    tuple[Annotated[float, Field(ge=16, le=4096)], ...],
    AsList,
    Field(min_length=1, max_length=12),
    AfterValidator(lambda fields: tuple(sorted(set(fields)))),
]


def distance_from_usual(field_um: float) -> float:
    return abs(math.log(field_um / USUAL_FIELD_UM))


class Preprocessing(BaseModel, frozen=True, extra="forbid", defer_build=True):
    field_um: Fields = (USUAL_FIELD_UM,)
    keep: Annotated[tuple[str, ...], BeforeValidator(parse_keep)] = ("TUM",)
    filter: str = "starter"
    stain: StainMethod = "macenko"
    stain_reference: Literal["tcga", "cohort"] = "tcga"
    cohort_stains: tuple[tuple[float, float, float, float], ...] = ()  # each stain's vector and strength, once fitted
    fill_holes: bool = False
    encoder: str = "dinov2-small-mid"
    min_tiles: int = Field(10, ge=0)  # tumour tiles that a slide needs
    max_tiles: int = Field(0, ge=0)  # of each field in a region; 0 for all
    augmentation: Augmentation = "laboratory"
    view_tiles: int = Field(32, ge=1)  # of each field in a region, the first ones that get augmented views

    @property
    def filters(self) -> bool:
        return self.keep != KEEP_ALL

    @property
    def viewed_tiles(self) -> int | None:
        return self.view_tiles

    @property
    def preferred_fields(self) -> list[float]:
        """The first that a region has decides whether it can be scored, and is the one drawn on its maps."""
        return sorted(self.field_um, key=distance_from_usual)

    @property
    def reference(self) -> Stains:
        fitted = np.array(self.cohort_stains)
        return Stains(fitted[:, :3], fitted[:, 3]) if fitted.size else REFERENCES[self.stain]
