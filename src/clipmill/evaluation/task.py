"""What every evaluation has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Evaluator
from clipmill.distributed import World
from clipmill.evaluation.encoder import Encoder
from clipmill.evaluation.metrics import Scores
from clipmill.models.built_model import BuiltModel
from clipmill.sources.captioned_images import CaptionedImages, open_captioned
from clipmill.sources.records import Team


class Task(ABC):
    """Data that has been opened and checked, and a way to score a model on it."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def main_metric(self) -> str | None: ...

    @abstractmethod
    def describe(self) -> str: ...

    def score(self, encoder: Encoder) -> Scores:
        """On all ranks together, under DataComp's names."""
        with encoder.evaluating():
            return self._score(encoder)

    @abstractmethod
    def _score(self, encoder: Encoder) -> Scores: ...


@dataclass(frozen=True)
class CaptionedTask(Task):
    """A task on pictures with their captions."""

    data: CaptionedImages

    @classmethod
    def open(cls, paths: str, config: TrainConfig, team: Team) -> Self:
        return cls(open_captioned(paths, config, team))

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def _extent(self) -> str:
        part = f" of {len(self.data.source):,}" * (self.data.count < len(self.data.source))
        return f"{self.name}: {self.data.count:,}{part} samples"


@dataclass(frozen=True)
class RunEvaluation:
    """A task as a training run uses it."""

    task: Task
    config: TrainConfig
    epochs_between: int
    names: dict[str, str]  # each of the task's scores that is logged, and its name there; the headline first

    @property
    def metric_names(self) -> list[str]:
        return list(self.names.values())

    def describe(self) -> str:
        return self.task.describe()

    def evaluator(self, built: BuiltModel, world: World, batch_size: int) -> Evaluator:
        def evaluate(model: object) -> dict[str, float]:
            scores = self.task.score(Encoder(model, built, world, batch_size, self.config))
            return {name: score for key, name in self.names.items() if (score := scores[key]) is not None}

        return evaluate
