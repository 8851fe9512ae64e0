"""Zero-shot classification with prompt ensembles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, Self

import torch
from torch import Tensor

from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.evaluation.encoder import Encoder, Note
from clipmill.evaluation.metrics import Scores, average_precision, place_of_first_match, share_of, shares_by_group
from clipmill.evaluation.task import Task
from clipmill.options.evaluation import TaskOptions
from clipmill.sources.labelled_images import LabelledImages, numbers_of, open_labelled
from clipmill.sources.records import Record, Team

DEFAULT_TEMPLATE = "a photo of a {c}."


def usable_templates(given: Sequence[str]) -> list[str]:
    """`{}` is accepted for `{c}`."""
    templates = [text.replace("{}", "{c}") for text in given or [DEFAULT_TEMPLATE]]
    for template in templates:
        if "{c}" not in template:
            raise InputError(f"The template {template!r} has no {{c}} for the class name. Try {DEFAULT_TEMPLATE!r}.")
    return templates


class Hits(NamedTuple):
    """A row for each image."""

    labels: Tensor
    predictions: Tensor
    places: Tensor  # of the right class in the ranking, from 0
    groups: Tensor  # the first columns of its `npy` member


class FurtherScores(NamedTuple):
    """What a data set reports beyond accuracy."""

    columns: int  # how many of `Hits.groups` it needs
    compute: Callable[[Hits], Scores]


@dataclass(frozen=True)
class ZeroShotTask(Task):
    data: LabelledImages
    further: FurtherScores | None = None

    @classmethod
    def open(cls, path: str, config: TaskOptions, team: Team, further: FurtherScores | None = None) -> Self:
        """With the user's prompts, else the data set's, else a default."""
        data = open_labelled(path, config, team)
        return cls(replace(data, templates=usable_templates(config.template or data.templates)), further)

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def main_metric(self) -> str:
        return "mean_average_precision" if self.data.is_multilabel else "acc1"

    def describe(self) -> str:
        return f"zero-shot on {self.data.describe()}"

    def _score(self, encoder: Encoder) -> Scores:
        columns = self.further.columns if self.further else 0
        scorer = ZeroShot(self.data, encoder, encoder.classifier(self.data.class_names, self.data.templates), columns)
        return scorer.multilabel_scores() if self.data.is_multilabel else scorer.scores(self.further)


@dataclass(frozen=True)
class ZeroShot:
    """One model's classifier on one data set."""

    data: LabelledImages
    encoder: Encoder
    classify: Callable[[Tensor], Tensor]
    group_columns: int

    @property
    def world(self) -> World:
        return self.encoder.world

    def scores(self, further: FurtherScores | None) -> Scores:
        hits = self._count_hits()
        return {
            "acc1": share_of(hits.places == 0),
            "acc5": share_of(hits.places < 5) if len(self.data.class_names) >= 5 else None,
            "mean_per_class_recall": fmean(shares_by_group(hits.places == 0, hits.labels).values()),
            **(further.compute(hits) if further else {}),
        }

    def multilabel_scores(self) -> Scores:
        data = self.data
        scores, labels = self.encoder.images(data.name, data.source, data.labels_of, lambda x, _: self.classify(x))
        is_positive = torch.zeros(scores.shape, dtype=torch.bool)
        for row, own in enumerate(labels):
            is_positive[row, own] = True
        if not is_positive.any():
            raise InputError(f"No image of {data.name} has a label.")
        each = [average_precision(*pair) for pair in zip(scores.cpu().T, is_positive.T, strict=True) if pair[1].any()]
        return {"mean_average_precision": fmean(each)}

    def _count_hits(self) -> Hits:
        note = _LabelAndGroups(self.data, self.group_columns)
        rows, notes = self.encoder.images(self.data.name, self.data.source, note, self._rank)
        stated = torch.tensor(notes).long()
        return Hits(stated[:, 0], rows[:, 0].cpu(), rows[:, 1].cpu(), stated[:, 1:])

    def _rank(self, features: Tensor, notes: list[Note]) -> Tensor:
        scores, device = self.classify(features), self.world.device
        labels = torch.tensor([note[0] for note in notes], device=device)
        matches = labels[:, None] == torch.arange(scores.shape[1], device=device)
        return torch.stack([scores.argmax(1), place_of_first_match(scores, matches)], dim=1)


@dataclass(frozen=True)
class _LabelAndGroups:
    data: LabelledImages
    columns: int

    def __call__(self, record: Record) -> list[int]:
        groups = numbers_of(record, self.columns)[: self.columns] if self.columns else []
        return [self.data.label_of(record), *map(int, groups)]
