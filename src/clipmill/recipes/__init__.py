"""Training methods: each supplies mathematics and data to the engine."""

from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.options.import_paths import create, import_object
from clipmill.recipes import caption, contrastive, supcon
from clipmill.recipes.recipe import Recipe
from clipmill.recipes.regions import clipself, densevlm, regionclip

RECIPES: dict[str, Recipe] = {
    "contrastive": contrastive.RECIPE,
    "supcon": supcon.RECIPE,
    "clipself": clipself.RECIPE,
    "regionclip": regionclip.RECIPE,
    "densevlm": densevlm.RECIPE,
    "caption": caption.RECIPE,
}


def find_recipe(config: TrainConfig) -> Recipe:
    """One of ours by name; or by import path a `Recipe`, or a function that makes one from `--recipe-args`."""
    if config.recipe in RECIPES:
        return RECIPES[config.recipe]
    found = import_object(config.recipe, "--recipe")
    if not isinstance(found, Recipe):
        found = create(found, (), config.recipe_args, "--recipe", config.recipe)
    elif config.recipe_args:
        raise InputError(f"--recipe-args needs a function that makes a recipe, and {config.recipe} is one itself.")
    if not isinstance(found, Recipe):
        raise InputError(f"--recipe {config.recipe} gives a {type(found).__name__}, not a clipmill.extending.Recipe.")
    return found
