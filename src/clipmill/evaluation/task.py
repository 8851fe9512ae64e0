"""What every evaluation has in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, cast

from torch import nn

from clipmill.contracts import Evaluator
from clipmill.distributed import World
from clipmill.evaluation.encoder import Encoder
from clipmill.evaluation.matryoshka import scores_at_each_width
from clipmill.evaluation.metrics import Scores
from clipmill.models.built_model import BuiltModel
from clipmill.options.common import CommonOptions
from clipmill.options.matryoshka import matryoshka_dims_of
from clipmill.scores import at_width
from clipmill.sources.captioned_images import CaptionedImages
from clipmill.sources.records import Head, Source, Team
from clipmill.towers.tower import ClipModel


class Task(ABC):
    """Data that has been opened and checked, and a way to score a model on it."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def main_metric(self) -> str | None: ...

    @property
    def right_answers(self) -> str | None:
        """What counts as right besides a sample's own answer. Scores are comparable only while this stays the same."""
        return None

    @property
    def validation_samples(self) -> Source | None:
        """Those that the training data should not have."""
        return None

    @abstractmethod
    def describe(self) -> str: ...

    def score(self, encoder: Encoder) -> Scores:
        """On all ranks together, under DataComp's names."""
        with encoder.evaluating():
            return scores_at_each_width(self._score, encoder)

    @abstractmethod
    def _score(self, encoder: Encoder) -> Scores: ...


class RecognisedTask(Task):
    """A task of a recipe package, which `clipmill eval` offers its data to before trying the general ones."""

    own_options: ClassVar[Sequence[str]] = ()  # these are refused unless some data is of this kind
    needed_data: ClassVar[str] = ""

    @classmethod
    @abstractmethod
    def for_data(cls, path: str, config: CommonOptions, team: Team, *, flag: str, is_asked: bool) -> Self | None:
        """None if the data that `flag` named is of another kind, unless `--task` has asked for this one."""


@dataclass(frozen=True)
class CaptionedTask(Task):
    """A task on pictures with their captions."""

    data: CaptionedImages

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def validation_samples(self) -> Source:
        return Head(self.data.source, self.data.count)

    @property
    def _extent(self) -> str:
        part = f" of {len(self.data.source):,}" if self.data.count < len(self.data.source) else ""
        return f"{self.name}: {self.data.count:,}{part} samples"


@dataclass(frozen=True)
class RunEvaluation:
    """A task as a training run uses it."""

    task: Task
    config: CommonOptions
    epochs_between: int
    names: dict[str, str]  # each of the task's scores that is logged, and its name there; the headline first

    @property
    def metric_names(self) -> list[str]:
        return list(self._logged.values())

    @property
    def _logged(self) -> dict[str, str]:
        """`names`, and the headline at each of `--matryoshka-dims`."""
        headline = list(self.names.items())[:1]
        widths = matryoshka_dims_of(self.config)
        return self.names | {at_width(key, each): at_width(name, each) for key, name in headline for each in widths}

    def describe(self) -> str:
        return self.task.describe()

    def evaluator(self, built: BuiltModel, world: World, batch_size: int) -> Evaluator:
        def evaluate(model: nn.Module) -> dict[str, float]:
            encoder = Encoder(
                cast(ClipModel, model),
                built,
                world,
                batch_size,
                self.config,
                dict(self.config),
                self.config.fast_towers,
            )
            scores = self.task.score(encoder)
            return {name: score for key, name in self._logged.items() if (score := scores[key]) is not None}

        return evaluate
