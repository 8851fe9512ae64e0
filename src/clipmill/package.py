"""What a recipe package declares. It names its parts by import path, so that each loads only when it is used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class RecipeEntry(NamedTuple):
    options: str  # a subclass of `CommonOptions`
    recipe: str  # a `Recipe`


class Command(NamedTuple):
    purpose: str
    module: str  # with `add_arguments` and `run`
    function: str  # what `clipmill` offers under the command's name
    fills_a_store: bool = False  # if so, `clipmill submit` takes it as it takes `embed`, and calls its `check`


@dataclass(frozen=True)
class Package:
    """The `PACKAGE` of a folder in `recipes/`."""

    recipes: Mapping[str, RecipeEntry]
    tasks: Mapping[str, str] = field(default_factory=dict)  # a `RecognisedTask` for each choice of `eval --task`
    eval_options: Sequence[str] = ()  # those of its options that `clipmill eval` takes too
    model_kinds: Mapping[str, str] = field(default_factory=dict)  # a `ModelKind` for each choice of `export --format`
    commands: Mapping[str, Command] = field(default_factory=dict)
