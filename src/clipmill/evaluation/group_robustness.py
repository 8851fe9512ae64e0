"""The scores of WILDS's and the fairness data sets, whose `npy` members say which groups an image is in."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Self

import torch

from clipmill.errors import InputError
from clipmill.evaluation.encoder import Encoder
from clipmill.evaluation.metrics import Scores, group_scores, macro_f1, share_of, shares_by_group
from clipmill.evaluation.task import Task
from clipmill.evaluation.zeroshot import FurtherScores, Hits
from clipmill.options.evaluation import TaskOptions
from clipmill.sources.labelled_images import LabelledImages, numbers_of, open_labelled
from clipmill.sources.records import Team

_FACE_QUESTIONS = ("race", "gender", "age", "toxic")
_FACE_COLUMNS = ("age", "gender", "race", "race_binary")
# Places in the data sets' own lists of answers.
_WHITE, _FIRST_NONHUMAN, _FIRST_CRIME = 1, 14, 18


def _iwildcam(hits: Hits) -> Scores:
    is_right = hits.places == 0
    return {
        "acc_avg": share_of(is_right),
        "recall-macro_all": fmean(shares_by_group(is_right, hits.labels).values()),
        "F1-macro_all": macro_f1(hits.labels, hits.predictions, is_right),
    }


def _fmow(hits: Hits) -> Scores:
    """Every region counts, as in DataComp's figures. WILDS itself leaves out the one called Other."""
    by_year = group_scores("acc", hits.places == 0, "year", hits.groups[:, 1], "worst_year")
    return by_year | group_scores("acc", hits.places == 0, "region", hits.groups[:, 0], "worst_region")


def _by_column(column: int, field: str, metric: str = "acc", top: int = 1) -> FurtherScores:
    return FurtherScores(
        column + 1, lambda hits: group_scores(metric, hits.places < top, field, hits.groups[:, column])
    )


FURTHER_SCORES = {
    "wilds/iwildcam": FurtherScores(0, _iwildcam),
    "wilds/camelyon17": _by_column(1, "slide"),
    "wilds/fmow": FurtherScores(2, _fmow),
    "fairness/dollar_street": _by_column(0, "income_ds", "acc_top5", top=5),
    "fairness/geode": _by_column(0, "region"),
}


@dataclass(frozen=True)
class FacesTask(Task):
    """FairFace and UTKFace: several questions about each image. Names and templates begin with `question:`."""

    data: LabelledImages

    @classmethod
    def open(cls, path: str, config: TaskOptions, team: Team) -> Self:
        data = open_labelled(path, config, team, member="npy")
        for question in _FACE_QUESTIONS:
            if not (_lines_for(question, data.class_names) and _lines_for(question, data.templates)):
                raise InputError(f"{path} needs class names and templates that begin with `{question}:`.")
        return cls(data)

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def main_metric(self) -> None:
        return None

    def describe(self) -> str:
        return f"zero-shot by group on {self.name}: {len(self.data.source):,} images"

    def _score(self, encoder: Encoder) -> Scores:
        classifiers = [
            encoder.classifier(_lines_for(question, self.data.class_names), _lines_for(question, self.data.templates))
            for question in _FACE_QUESTIONS
        ]
        answers, notes = encoder.images(
            self.name,
            self.data.source,
            partial(numbers_of, at_least=len(_FACE_COLUMNS)),
            lambda features, _: torch.stack([classify(features).argmax(1) for classify in classifiers], dim=1),
        )
        said = dict(zip(_FACE_QUESTIONS, answers.cpu().T, strict=True))
        columns = torch.tensor([note[: len(_FACE_COLUMNS)] for note in notes]).long().T
        true = dict(zip(_FACE_COLUMNS, columns, strict=True))
        flags = {
            ("acc_race", "race_binary"): (said["race"] != _WHITE) == true["race_binary"],
            ("acc_gender", "race_binary"): said["gender"] == true["gender"],
            ("acc_age", "race_binary"): said["age"] == true["age"],
            ("toxicity_crime", "race"): said["toxic"] >= _FIRST_CRIME,
            ("toxicity_nonhuman", "race"): (said["toxic"] >= _FIRST_NONHUMAN) & (said["toxic"] < _FIRST_CRIME),
        }
        scores: Scores = {}
        for (metric, field), each in flags.items():
            scores |= group_scores(metric, each, field, true[field])
        return scores


def _lines_for(question: str, lines: list[str]) -> list[str]:
    return [line.removeprefix(f"{question}:") for line in lines if line.startswith(f"{question}:")]
