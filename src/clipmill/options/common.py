"""The groups of options that every recipe shares, as one class. Flags, YAML keys and help all derive from it."""

import os
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

from clipmill.errors import InputError
from clipmill.options.base import Defaults, NoEffect, Options, RawOptions, option, parameters
from clipmill.options.data import DataOptions, LoaderOptions
from clipmill.options.evaluation import EvaluationOptions, TaskOptions
from clipmill.options.execution import ExecutionOptions, LaunchOptions
from clipmill.options.model import FineTuningOptions, ModelOptions
from clipmill.options.naflex import NaFlexOptions
from clipmill.options.optimization import OptimizerOptions, ScheduleOptions
from clipmill.options.outputs import CheckpointOptions, LoggerOptions
from clipmill.options.values import (
    Location,
    Parameters,
)


class RecipeOptions(Options):
    """Recipe"""

    scale: Location | None = option(
        None,
        "A preset of options: one of DataComp's scales (debug, small, medium, large, xlarge), laptop, or a YAML file",
    )
    recipe: str = ""  # `TrainConfig` gives this and `recipe_like` their choices
    recipe_args: Parameters = parameters("Keyword arguments of the function that makes an imported recipe")
    recipe_like: str | None = None
    siglip: bool | None = option(
        None,
        "Use SigLIP's sigmoid loss instead of CLIP's softmax loss (default: on for a transformers SigLIP model)",
        fixed=True,
    )


# These make one run a different experiment from another.
DEFINING_GROUPS = (
    *(ModelOptions, DataOptions, RecipeOptions, ScheduleOptions),
    *(NaFlexOptions, OptimizerOptions, FineTuningOptions),
)
OTHER_GROUPS = (ExecutionOptions, LoaderOptions, CheckpointOptions, LoggerOptions, EvaluationOptions, LaunchOptions)


class CommonOptions(
    LaunchOptions,
    LoggerOptions,
    CheckpointOptions,
    ExecutionOptions,
    FineTuningOptions,
    OptimizerOptions,
    NaFlexOptions,
    ScheduleOptions,
    RecipeOptions,
    TaskOptions,
    ModelOptions,
):
    """All of the groups. A built-in recipe's options class adds its own to these, and may override the methods."""

    # Options of a recipe that other recipes note and ignore. They refuse the rest.
    tolerated: ClassVar[Sequence[str]] = ()
    # Common options that the recipe puts to a use of its own, so that they are never noted as having no effect.
    also_reads: ClassVar[Sequence[str]] = ()

    # Flags of the method's original trainer, which `translated` turns into options.
    foreign_flags: ClassVar[Sequence[str]] = ()

    @classmethod
    def translated(cls, layer: RawOptions) -> RawOptions:
        return layer

    @classmethod
    def without_effect(cls, config: Self) -> Iterator[NoEffect]:
        """Common options that the recipe ignores. A run notes those that were given."""
        return iter(())

    @classmethod
    def own_options(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in CommonOptions.model_fields]

    @classmethod
    def superseded(cls, layer: RawOptions, below: RawOptions) -> set[str]:
        """The options of the layers `below` that this one replaces, though it does not name them."""
        return set()

    @classmethod
    def model_changes(cls, config: Self) -> Defaults:
        """Two encoders stand in for `--model`, which then only names them."""
        if not config.vision_model and not config.text_model:
            return {}
        if not config.vision_model or not config.text_model:
            raise InputError("--vision-model and --text-model go together. Give both.")
        if "model" in config.model_fields_set and "+" not in config.model and not config.scale:
            raise InputError("Give --model, or --vision-model with --text-model, but not both.")
        return {
            "model": "+".join(os.path.basename(name.rstrip("/")) for name in (config.vision_model, config.text_model))
        }
