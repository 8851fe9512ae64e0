"""Every option of `clipmill train`, in one flat class: the common ones and those of all built-in recipes."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal, Self

from pydantic import ConfigDict, create_model, field_validator, model_validator

from clipmill.errors import did_you_mean
from clipmill.options.base import names_where, option
from clipmill.options.common import OTHER_GROUPS, CommonOptions
from clipmill.options.import_paths import is_import_path
from clipmill.options.open_clip_compat import RECIPE_ALIASES
from clipmill.options.values import ImportPath
from clipmill.registry import DEFAULT_RECIPE, RECIPE_ENTRIES

RECIPE_OPTIONS: dict[str, type[CommonOptions]] = {
    name: resolve_name(entry.options) for name, entry in RECIPE_ENTRIES.items()
}

if TYPE_CHECKING:
    _AllOptions = CommonOptions
    RecipeName = str
else:
    _AllOptions = create_model("_AllOptions", __base__=tuple(RECIPE_OPTIONS.values()))
    RecipeName = Literal[tuple(RECIPE_OPTIONS)]


class TrainConfig(_AllOptions):
    """The options of a run. Each field is the flag of the same name. An imported recipe may add options of its own."""

    model_config = ConfigDict(extra="allow")

    recipe: RecipeName | ImportPath = option(
        DEFAULT_RECIPE,
        "The training method: a built-in recipe, or an import path such as file.py:NAME for your own",
        fixed=True,
    )
    recipe_like: RecipeName | None = option(
        None, f"The built-in recipe whose options and defaults an imported recipe inherits (default: {DEFAULT_RECIPE})"
    )

    @field_validator("recipe", "recipe_like", mode="before")
    @classmethod
    def _our_spelling(cls, name: object) -> object:
        return RECIPE_ALIASES.get(name, name) if isinstance(name, str) else name

    @model_validator(mode="after")
    def _only_imported_recipes_add_options(self) -> Self:
        if self.model_extra and not is_import_path(self.recipe):
            name = next(iter(self.model_extra))
            raise ValueError(f"{name} is not an option.{did_you_mean(name, TrainConfig.model_fields)}")
        return self


_NOT_DEFINING = {name for group in OTHER_GROUPS for name in group.model_fields}
_NOT_DEFINING |= set(names_where(TrainConfig, "defines_run", False))
# These make one run a different experiment from another, as do all options that an imported recipe adds.
DEFINING_OPTIONS = [name for name in TrainConfig.model_fields if name not in _NOT_DEFINING]
