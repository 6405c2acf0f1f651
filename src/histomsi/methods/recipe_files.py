"""Reading recipes from TOML: the shipped ones by name, and users' own."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from histomsi.errors import InputError
from histomsi.methods.recipe import RECIPE_KINDS, Depth, PublishedRecipe, Recipe
from histomsi.networks.encoders import encoder_name
from histomsi.settings import validated
from histomsi.slides.other_tools import is_other_tools

RECIPES = Path(__file__).with_name("recipes")
DEFAULT_RECIPE = "linear"
CLINICAL_RECIPE = "E1"
MAX_NESTING = 10
# Settings of how a run is validated and which columns it takes, rather than of the method.
_NOT_DEPARTURES = {"targets", "use", "cohort_stains", "sensitivity", "min_steps"}


@dataclass(frozen=True)
class RecipeFile:
    name: str
    settings: dict[str, Any]
    at_depth: dict[str, dict[str, Any]]  # changes for each depth of training
    paper: str  # the one whose settings these are, if any
    as_published: dict[str, Any]  # the settings of the shipped recipe that it is, or extends

    @property
    def kind(self) -> type[Recipe]:
        return recipe_kind(self.settings)

    def recipe(self, overrides: Mapping[str, Any], default_depth: Depth = "frozen") -> Recipe:
        settings = self.settings | dict(overrides)
        if (depth := str(settings.get("depth", "frozen"))) == "auto":
            depth = default_depth
        recipe = parse_recipe(self.settings | self.at_depth.get(depth, {}) | dict(overrides) | {"depth": depth})
        return recipe if is_other_tools(recipe.encoder) else changed(recipe, encoder=encoder_name(recipe.encoder))

    def departures(self, used: Recipe) -> dict[str, tuple[Any, Any]]:
        """For a paper's recipe, each setting that differs: the paper's value, and the one used."""
        if not self.paper or recipe_kind(self.as_published) is not type(used):
            return {}
        depth = "full" if self.as_published.get("depth") == "auto" else used.depth
        own, others = parse_recipe(self.as_published | {"depth": depth}).model_dump(), used.model_dump()
        return {key: (own[key], others[key]) for key in own if own[key] != others[key] and key not in _NOT_DEPARTURES}


def recipe_kind(settings: Mapping[str, Any]) -> type[Recipe]:
    if (method := str(settings.get("method", "linear"))) not in RECIPE_KINDS:
        raise InputError(f"There is no method {method!r}. Choose one of {', '.join(RECIPE_KINDS)}.")
    return RECIPE_KINDS[method]


def parse_recipe(settings: Mapping[str, Any]) -> Recipe:
    return validated(recipe_kind(settings), settings)


def changed(recipe: Recipe, **changes: Any) -> Recipe:
    return parse_recipe(recipe.model_dump() | changes)


def read_recipes(sources: Sequence[str | Path]) -> list[RecipeFile]:
    """A file with a list under `compare` stands for those recipes."""
    found: dict[str, RecipeFile] = {}
    for source in sources:
        path, contents = _contents(source, Path())
        for member in contents.get("compare", [path]):
            file = _recipe_file(*_contents(member, path.parent))
            if file.kind is PublishedRecipe:
                raise InputError(f"{path} names no method that can be trained.")
            if found.setdefault(file.name.casefold(), file) != file:
                raise InputError(f"Two recipes are named {file.name}. Rename one of the files.")
    return list(found.values())


def _recipe_file(path: Path, contents: dict[str, Any], nesting: int = 0) -> RecipeFile:
    if nesting > MAX_NESTING:
        raise InputError(f"{path} extends itself, or over {MAX_NESTING} other recipes. Correct its `extends`.")
    base = RecipeFile("", {}, {}, "", {})
    if "extends" in contents:
        base = _recipe_file(*_contents(str(contents.pop("extends")), path.parent), nesting + 1)
    tables = {depth: contents.pop(depth) for depth in get_args(Depth) if isinstance(contents.get(depth), dict)}
    paper = contents.pop("paper", base.paper)
    # What a recipe sets itself outranks what the recipe that it extends would change.
    inherited = {d: {k: v for k, v in table.items() if k not in contents} for d, table in base.at_depth.items()}
    at_depth = {depth: inherited.get(depth, {}) | tables.get(depth, {}) for depth in get_args(Depth)}
    settings = base.settings | contents
    is_original = path.parent == RECIPES or not base.paper
    return RecipeFile(path.stem, settings, at_depth, paper, settings if is_original else base.as_published)


def _contents(source: str | Path, folder: Path) -> tuple[Path, dict[str, Any]]:
    shipped = {path.stem.casefold(): path for path in sorted(RECIPES.glob("*.toml"))}
    path = shipped.get(str(source).casefold(), folder / Path(source).expanduser())
    if not path.is_file():
        names = ", ".join(path.stem for path in shipped.values())
        raise InputError(f"There is no recipe {str(source)!r}. Give a TOML file, or one of: {names}.")
    try:
        return path.absolute(), tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} isn't valid TOML: {error}.") from error
