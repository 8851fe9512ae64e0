"""The few types through which data, recipes, the engine and hooks meet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from clipmill.config.naflex import PatchShape
from clipmill.errors import ClipmillError
from clipmill.sources.records import Record

Batch = dict[str, Tensor]
Json = dict[str, Any]  # plain values, as a file stores them
ParameterGroup = dict[str, Any]  # as torch's optimizers take it
RECIPE_PREFIX = "recipe:"  # before the names of the weights that are not the model's
# Scores a model on every rank together. The names follow `eval/` in the metrics.
Evaluator = Callable[[nn.Module], dict[str, float]]
# What a rank does when it is not computing.
Activity = Literal["data", "communication", "saving", "evaluation"]


class Ref(NamedTuple):
    """A record, and the seed of its augmentation."""

    record: int
    seed: int


class Sampler(Protocol):
    """Which samples form each step. It knows nothing of ranks or workers."""

    def refs(self, step: int, rows: range) -> list[Ref]:
        """For some rows of the global batch of a zero-based step."""

    def substitute(self, ref: Ref, attempt: int) -> Ref:
        """What to try in place of a damaged record."""


class Transform(Protocol):
    """From records to batches. Runs in loader workers."""

    def sample(self, record: Record, seed: int) -> Any:
        """A function of its arguments alone. Raises `DamagedSampleError` if the record cannot be used."""

    def collate(self, samples: Sequence[Any]) -> Batch: ...


@runtime_checkable
class Augmenting(Protocol):
    """A transform that `--aug-ramp-start` can be used with."""

    def at_strength(self, strength: float) -> Transform:
        """With its augmentation weakened: none at 0, all of it at 1."""


@runtime_checkable
class Patching(Protocol):
    """A transform that can follow a NaFlex schedule."""

    def at_shape(self, shape: PatchShape) -> Transform: ...


class Damage(NamedTuple):
    key: str
    origin: str
    reason: str

    def describe(self) -> str:
        return f"{self.key} in {self.origin}: {self.reason}"


class StepData(NamedTuple):
    """One rank's part of a step, on its device."""

    micro_batches: list[Batch]
    damaged: list[Damage]


class Outputs(NamedTuple):
    features: dict[str, Tensor]  # the inputs of `joint_loss`, each with any number of rows and any dtype
    sums: dict[str, Tensor]  # scalar loss terms, not yet divided by their counts


FeaturePart = Literal["rows", "columns"]  # of the features of a separable loss


class Objective(nn.Module, ABC):
    """A method's mathematics. The engine owns accumulation and every collective.

    The loss of a step is `joint_loss` over the global batch, plus each sum over its global count.
    """

    has_joint_loss = True
    one_row_per_sample = False  # of every feature. If so, the ranks need not exchange their row counts
    # A separable loss reads some features, its "rows", only for the samples in `rows`, as the sigmoid loss reads the
    # images. Those then need no replay. `forward` must also take a `FeaturePart`, and give only that part.
    is_separable = False

    def prepare(self, batch: Batch) -> Batch:
        """Work without gradients that is done once for each micro-batch, such as running a frozen teacher."""
        return batch

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """This micro-batch's part of each sum's denominator."""
        return {}

    @abstractmethod
    def forward(self, batch: Batch) -> Outputs:
        """Every parameter that `joint_loss` needs must leave here as a feature, so that it counts once."""

    def joint_loss(self, features: dict[str, Tensor], rows: range) -> Tensor:
        """The share of a cross-sample loss that falls to the samples in `rows`. All shares add up to the loss.

        Each feature has the rows of the whole global batch, in the order of their samples.
        """
        raise NotImplementedError

    def sharding_units(self) -> Sequence[nn.Module]:
        """Modules whose weights FSDP gathers one at a time, inner ones first. The rest are gathered together.

        A unit's weights may be used only while it is called, and every rank must make the same calls.
        """
        return ()

    def after_update(self) -> None:
        """Restore constraints on the parameters. Under FSDP, all but scalars are shards here and in `gauges`."""

    def gauges(self) -> dict[str, Tensor]:
        """Scalars worth logging."""
        return {}


class MovingAverage(Protocol):
    """A moving average of the trainable parameters."""

    weights: dict[str, Tensor]  # by name; shards under FSDP
    mass: Tensor  # how far it has filled up, from 0 to 1


@dataclass(frozen=True)
class Weights:
    """What a run trains and stores: the model, and whatever else the objective has, such as an extra head."""

    model: nn.Module
    objective: nn.Module

    def of_recipe(self) -> dict[str, Tensor]:
        """The objective's own parameters and buffers, named with `RECIPE_PREFIX`. Even a frozen one may change."""
        in_model = {*self.model.parameters(), *self.model.buffers()}
        return {
            RECIPE_PREFIX + name: tensor
            for name, tensor in self.objective.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and tensor not in in_model
        }

    def parameters(self, remove_duplicate: bool = True) -> dict[str, Tensor]:
        """By name. A tied parameter has several names, of which `remove_duplicate` keeps the first."""
        unique = {
            RECIPE_PREFIX + name for name, _ in self.objective.named_parameters(remove_duplicate=remove_duplicate)
        }
        own = {name: tensor for name, tensor in self.of_recipe().items() if name in unique}
        return {**dict(self.model.named_parameters(remove_duplicate=remove_duplicate)), **own}

    def state_dict(self) -> dict[str, Tensor]:
        return self.model.state_dict() | {name: tensor.detach() for name, tensor in self.of_recipe().items()}


@dataclass
class TrainState:
    """All that changes during a run. The data position and every random state follow from `step`."""

    weights: Weights
    optimizer: torch.optim.Optimizer
    loss_scaler: nn.Module  # the loss scale and the counts of skipped steps
    step: int = 0  # updates completed
    damaged_samples: int = 0
    ema: MovingAverage | None = None


@dataclass
class StepReport:
    """What the step that just ended did."""

    step: int
    scalars: dict[str, Tensor]  # still on the device, and the same on all ranks
    lr: float
    data_wait: float
    flops: float  # this rank's in a step, by the launch's first
    is_final: bool
    damaged: list[Damage] = field(default_factory=list)  # of all ranks, once they have voted
    stop_reason: str | None = None  # a hook sets this, on all ranks, to end the launch
    error: ClipmillError | None = None  # likewise; it is raised once the other hooks have saved the work
    ends_phase: bool = False  # the next step, if any, has another model and other hooks

    @property
    def ends_launch(self) -> bool:
        return self.is_final or self.ends_phase or self.stop_reason is not None or self.error is not None

    @cached_property
    def values(self) -> dict[str, float]:
        """The scalars as numbers. This waits for the device, so hooks ask only when they log or save."""
        numbers = torch.stack([scalar.double() for scalar in self.scalars.values()]).tolist()
        return dict(zip(self.scalars, numbers, strict=True))


class Hook:
    """A side effect. Hooks run on every rank, in a fixed order."""

    activity: Activity | None = None  # what its time counts as

    def start(self, state: TrainState) -> None:
        """Before this launch's first step."""

    def vote(self, report: StepReport) -> int:
        """Something that only this rank knows, such as its clock or a signal.

        With several ranks this is asked before the step computes, so the report has no scalars yet.
        """
        return 0

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        """`votes` is the sum of `vote` over all ranks, so that they all act alike."""
