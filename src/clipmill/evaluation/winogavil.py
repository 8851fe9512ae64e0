"""WinoGAViL: choosing, from a few pictures, those that go with a cue."""

from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean

import torch

from clipmill.errors import InputError
from clipmill.evaluation.encoder import Encoder
from clipmill.evaluation.metrics import Scores
from clipmill.evaluation.task import Task
from clipmill.sources.winogavil_data import Puzzles

_SIZES = {"5": (5,), "6": (6,), "10": (10,), "12": (12,), "5-6": (5, 6), "10-12": (10, 12)}


@dataclass(frozen=True)
class WinogavilTask(Task):
    data: Puzzles

    @property
    def name(self) -> str:
        return "WinoGAViL"

    @property
    def main_metric(self) -> str:
        return "jaccard_score_10-12"

    def describe(self) -> str:
        return f"{self.name}: {len(self.data.puzzles):,} puzzles over {len(self.data.pictures):,} images"

    def _score(self, encoder: Encoder) -> Scores:
        images = encoder.images(self.name, self.data.pictures, attrgetter("key"))[0].cpu()
        if len(images) < len(self.data.pictures):
            raise InputError("Its puzzles need all of their images. Download the dataset again.")
        cues = encoder.texts([_prompt(puzzle.cue) for puzzle in self.data.puzzles]).cpu()
        by_size = defaultdict(list)
        for puzzle, cue in zip(self.data.puzzles, cues, strict=True):
            is_associated, wanted = torch.tensor(puzzle.is_associated), sum(puzzle.is_associated)
            # The wrong candidates come first, and win any tie: a set may list its answers before the rest.
            order = is_associated.argsort(stable=True)
            scores = (images[puzzle.candidates] @ cue)[order]
            right = int(is_associated[order][scores.argsort(descending=True, stable=True)[:wanted]].sum())
            by_size[len(puzzle.candidates)].append(right / (2 * wanted - right))
        result: Scores = {"avg_jaccard_score": fmean(score for each in by_size.values() for score in each)}
        for name, sizes in _SIZES.items():
            chosen = [score for size in sizes for score in by_size[size]]
            result[f"jaccard_score_{name}"] = fmean(chosen) if chosen else None
        return result


def _prompt(cue: str) -> str:
    return f"{'An' if cue.lower().startswith(tuple('aeiou')) else 'A'} {cue.lower()}"
