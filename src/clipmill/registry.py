"""All that the recipe packages declare, by name. No other module knows which packages there are."""

from importlib import import_module

from clipmill import recipes
from clipmill.package import Package

DEFAULT_RECIPE = recipes.DEFAULT_RECIPE
_PACKAGES: list[Package] = [import_module(f"clipmill.recipes.{name}").PACKAGE for name in recipes.PACKAGES]
RECIPE_ENTRIES = {name: entry for package in _PACKAGES for name, entry in package.recipes.items()}
RECIPE_TASKS = {name: path for package in _PACKAGES for name, path in package.tasks.items()}
RECIPE_EVAL_OPTIONS = [name for package in _PACKAGES for name in package.eval_options]
MODEL_KINDS = {name: path for package in _PACKAGES for name, path in package.model_kinds.items()}
RECIPE_COMMANDS = {name: command for package in _PACKAGES for name, command in package.commands.items()}
