"""What a training method gives the run. `run` looks a recipe up by name, and knows nothing else about it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from clipmill.contracts import Evaluator, Json, Objective, ParameterGroup, Transform
from clipmill.data.training_data import TrainingData
from clipmill.distributed import World
from clipmill.evaluation.task import Task
from clipmill.export.export_format import ExportFormat
from clipmill.models.built_model import BuiltModel, Skeleton
from clipmill.models.footprint import Footprint
from clipmill.options.base import Options, RawOptions
from clipmill.options.common import CommonOptions
from clipmill.report.gallery import Gallery
from clipmill.sources.records import Record, Team
from clipmill.towers.frozen_part import FrozenPart
from clipmill.towers.tower import ClipModel

# At run time always a `TrainConfig`. A recipe names the part of it that it reads.
Config = TypeVar("Config", bound=CommonOptions)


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
    # For the optimizer. The objective's own trainable parameters, such as an extra head, join these by themselves.
    parameter_groups: list[ParameterGroup]
    chance_loss: Callable[[int], float]  # of a model that has learned nothing, by batch size
    summary: dict[str, str]  # lines for the start-up summary
    # Work for all ranks before the first step, given the whole model with the weights that this launch starts from.
    set_up: Callable[[ClipModel, World], None] | None = None
    side_files: dict[str, bytes] = field(default_factory=dict)  # for the run folder, by name
    # Those that the transform collates for and the objective calls. The run may cache their outputs.
    frozen_parts: Sequence[FrozenPart] = ()


@dataclass(frozen=True)
class Trained(Generic[Config]):
    """A run after its last step or after an evaluation, on the main rank alone."""

    config: Config
    built: BuiltModel  # for the transform and the tokenizer; its own model may be sharded
    model: ClipModel  # whole, blended if --alpha says so, and in evaluation mode
    device: torch.device
    batch_size: int  # that fits
    data: TrainingData
    evaluations: Sequence[Evaluation]


@dataclass(frozen=True)
class Beginning:
    """What a launch has before its model exists. Every rank has the same."""

    data: TrainingData
    world: World
    stored: Json | None  # the model's description in the checkpoint that is about to be restored
    weights: str | None  # the bare weights that --resume named


@dataclass(frozen=True)
class OwnModel(Generic[Config]):
    """How a recipe makes a model that is not simply the one that `--model` names."""

    read_architecture: Callable[[Config], Json]  # a run resumes only while this stays the same
    build_skeleton: Callable[[Config, str], Skeleton]  # on a device, to estimate its memory
    build: Callable[[Config, Beginning], BuiltModel]


@dataclass(frozen=True)
class ModelKind:
    """How other commands use the models of an `OwnModel`. They recognise one by its description."""

    describes: Callable[[Json], bool]  # whether an architecture is of this kind
    # From a description, weights, their origin, and the import paths that the user allows.
    rebuild: Callable[[Json, Mapping[str, Tensor], str, Sequence[str]], BuiltModel]
    export: ExportFormat
    read_export: Callable[[Path], tuple[Json, dict[str, Tensor]]]  # the description and the weights
    # What `clipmill eval` scores in place of a task that it opened from a path.
    task_for: Callable[[Task, str, CommonOptions, Team], Task]
    eval_options: Sequence[str]  # that apply to no other model


class Stage(NamedTuple):
    """A run that a demo's own depends on."""

    purpose: str
    name: str  # of its run folder, inside the demo's data folder
    settings: str  # a shipped file of options
    options: RawOptions


@dataclass(frozen=True)
class Demo(Generic[Config]):
    """What `clipmill demo` does. The path that each function gets is the folder `data/` inside the run folder."""

    settings: str  # a shipped file of options
    places: Callable[[Path], RawOptions]  # the options that name the model and the data
    draw: Callable[[Path], None]  # makes the data
    metric: str  # the figure that is printed, without `eval/`; a fraction
    headline: str  # what that figure is
    chance: float | None = None
    stages: Callable[[Path], Sequence[Stage]] | None = None
    examples: Callable[[Path, Config, BuiltModel], list[str]] | None = None  # lines about the trained model


@dataclass(frozen=True)
class Recipe(Generic[Config]):
    """In stages, so that a dry run and `clipmill samples` get by without a model."""

    # Given the model's architecture too; raises `InputError` if the recipe cannot train that.
    choose_loss: Callable[[Config, Json], str]
    open_data: Callable[[Config, Team], TrainingData]
    open_evaluations: Callable[[Config, Team], Sequence[Evaluation]]
    build: Callable[[Config, BuiltModel], Method]
    # What the transform makes of a record under a seed, as JSON; it rejects the records that the transform does.
    describe_sample: Callable[[Config, Record, int], Json]
    best_metric: str | None = None  # the default of --best-metric, in runs whose evaluations give it
    illustrate: Callable[[Trained[Config]], Gallery | None] | None = (
        None  # images for the report; called without gradients
    )
    illustrates_evaluations: bool = False  # the images also go to TensorBoard and wandb, after each evaluation
    own_model: OwnModel[Config] | None = None
    syncs_batch_norm: bool = False  # the default of --use-bn-sync
    options: type[Options] | None = None  # its own flags, which the functions above find in their config
    # Given the model's memory footprint, that of a training step, with any teacher or larger input.
    footprint: Callable[[Config, Footprint], Footprint] | None = None
    demo: Demo[Config] | None = None  # by default, `clipmill demo` trains on captioned drawings
    # Lines for the summary, on the main rank, given a way to read some training records. It may raise `InputError`.
    survey: Callable[[Config, Callable[[], Iterator[Record]]], dict[str, str]] | None = None
    # For --val-fraction: from all the data, what is left to train on, and the evaluation of the rest.
    hold_out: Callable[[Config, TrainingData, Team], tuple[TrainingData, Evaluation]] | None = None
    # Given the model's architecture, what is unwise about the options. A dry run gives these too.
    warnings: Callable[[Config, Json], Iterable[str]] | None = None
    has_joint_loss: bool = True  # as its objective says. Without one nothing is replayed, so no memory goes to graphs
    takes_patches: bool = False  # whether it can train NaFlex models
