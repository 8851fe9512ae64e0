"""Importing the recipes and the kinds of models that the registry names."""

from functools import cache
from pkgutil import resolve_name

from clipmill.errors import InputError
from clipmill.options.base import Options
from clipmill.options.common import RecipeOptions
from clipmill.options.import_paths import create, import_object
from clipmill.recipes.recipe import ModelKind, Recipe
from clipmill.registry import MODEL_KINDS, RECIPE_ENTRIES


@cache
def builtin_recipes() -> dict[str, Recipe]:
    """One dictionary for the whole process, since programs may change it as `clipmill.extending.RECIPES`."""
    return {name: resolve_name(entry.recipe) for name, entry in RECIPE_ENTRIES.items()}


def model_kinds() -> dict[str, ModelKind]:
    return {name: resolve_name(path) for name, path in MODEL_KINDS.items()}


def find_recipe(config: RecipeOptions) -> Recipe:
    """A built-in one by name; or by import path a `Recipe`, or a function that makes one from `--recipe-args`."""
    if config.recipe in RECIPE_ENTRIES:
        return builtin_recipes()[config.recipe]
    found = import_object(config.recipe, "--recipe")
    if not isinstance(found, Recipe):
        found = create(found, (), config.recipe_args, "--recipe", config.recipe)
    elif config.recipe_args:
        raise InputError(f"--recipe-args needs a function that makes a recipe, and {config.recipe} is one itself.")
    if not isinstance(found, Recipe):
        raise InputError(f"--recipe {config.recipe} gives a {type(found).__name__}, not a clipmill.extending.Recipe.")
    if found.options and not (isinstance(found.options, type) and issubclass(found.options, Options)):
        raise InputError(f"The `options` of --recipe {config.recipe} must be a subclass of clipmill.extending.Options.")
    return found
