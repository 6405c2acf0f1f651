"""Recipes: a method and its settings, as validated data."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from histomsi.errors import InputError
from histomsi.networks.encoders import find_encoder
from histomsi.settings import validated
from histomsi.slides.preprocessing import Preprocessing

RECIPES = Path(__file__).with_name("recipes")


def _as_list(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]


class Recipe(Preprocessing, frozen=True):
    method: Literal["linear"] = "linear"
    views: int = Field(2, ge=0, le=16)  # augmented copies of each region's first tiles
    shrinkage: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_as_list), Field(min_length=1)] = (0.3, 1, 3)
    inner_folds: int = Field(5, ge=2, le=20)
    inner_repeats: int = Field(3, ge=1, le=20)
    sensitivity: float = Field(0.95, gt=0, lt=1)


def load_recipe(source: str | Path, overrides: Mapping[str, Any]) -> Recipe:
    shipped = {path.stem: path for path in RECIPES.glob("*.toml")}
    path = shipped.get(str(source), Path(source))
    if not path.is_file():
        raise InputError(f"There is no recipe {str(source)!r}. Give a TOML file, or one of: {', '.join(shipped)}.")
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} isn't valid TOML: {error}.") from error
    recipe = validated(Recipe, settings | dict(overrides))
    find_encoder(recipe.encoder)
    return recipe
