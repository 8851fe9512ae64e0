"""What a training method gives the run. `run` looks a recipe up by name, and knows nothing else about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Evaluator, Objective, Transform
from clipmill.data.training_data import TrainingData
from clipmill.distributed import World
from clipmill.models.built_model import BuiltModel, Skeleton
from clipmill.report.gallery import Gallery
from clipmill.sources.records import Record, Team


class Evaluation(Protocol):
    """A task whose data has been opened and checked."""

    @property
    def epochs_between(self) -> int:
        """0 if it runs only at step 0 and at the end."""

    @property
    def metric_names(self) -> Sequence[str]:
        """The headline first. A loss has "loss" in its name; for all others, higher is better."""

    def describe(self) -> str: ...

    def evaluator(self, built: BuiltModel, world: World, batch_size: int) -> Evaluator: ...


@dataclass(frozen=True)
class Method:
    """The parts of a recipe that need the model."""

    objective: Objective
    transform: Transform
    parameter_groups: list[dict[str, Any]]
    chance_loss: Callable[[int], float]  # of a model that has learned nothing, by batch size
    summary: dict[str, str]  # lines for the start-up summary
    # Work for all ranks before the first step, given the whole model with the weights that this launch starts from.
    set_up: Callable[[Any, World], None] | None = None
    side_files: dict[str, bytes] = field(default_factory=dict)  # for the run folder, by name


@dataclass(frozen=True)
class Trained:
    """A run after its last step or after an evaluation, on the main rank alone."""

    config: TrainConfig
    built: BuiltModel  # for the transform and the tokenizer; its own model may be sharded
    model: Any  # whole, blended if --alpha says so, and in evaluation mode
    device: torch.device
    batch_size: int  # that fits
    data: TrainingData
    evaluations: Sequence[Evaluation]


@dataclass(frozen=True)
class Beginning:
    """What a launch has before its model exists. Every rank has the same."""

    data: TrainingData
    world: World
    stored: dict[str, Any] | None  # the model's description in the checkpoint that is about to be restored
    weights: str | None  # the bare weights that --resume named


@dataclass(frozen=True)
class OwnModel:
    """How a recipe makes a model that is not simply the one that `--model` names."""

    read_architecture: Callable[[TrainConfig], dict[str, Any]]  # a run resumes only while this stays the same
    build_skeleton: Callable[[TrainConfig, str], Skeleton]  # on a device, to estimate its memory
    build: Callable[[TrainConfig, Beginning], BuiltModel]


@dataclass(frozen=True)
class Recipe:
    """In stages, so that a dry run and `clipmill samples` get by without a model."""

    # Given the model's architecture too; raises `InputError` if the recipe cannot train that.
    choose_loss: Callable[[TrainConfig, dict[str, Any]], str]
    open_data: Callable[[TrainConfig, Team], TrainingData]
    open_evaluations: Callable[[TrainConfig, Team], Sequence[Evaluation]]
    build: Callable[[TrainConfig, BuiltModel], Method]
    # What the transform makes of a record under a seed, as JSON; it rejects the records that the transform does.
    describe_sample: Callable[[TrainConfig, Record, int], dict[str, Any]]
    best_metric: str | None = None  # the default of --best-metric, in runs whose evaluations give it
    illustrate: Callable[[Trained], Gallery | None] | None = None  # pictures for the report; called without gradients
    illustrates_evaluations: bool = False  # the pictures also go to TensorBoard and wandb, after each evaluation
    own_model: OwnModel | None = None
    syncs_batch_norm: bool = False  # the default of --use-bn-sync
