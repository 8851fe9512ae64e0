"""Choosing among the train, validation and test splits of a data set."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from clipmill.errors import InputError
from clipmill.options.evaluation import TaskOptions
from clipmill.sources.columns import keyword
from clipmill.terminal import log

Reading = TypeVar("Reading", bound=TaskOptions)

_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "eval": "val", "testing": "test"}
_FOR_TRAINING, _HELD_OUT = ("train", "restval", "trainval"), ("val", "test")


def standard_name(split: object) -> str:
    name = keyword(split)
    return _SPELLINGS.get(name, name)


def is_split_name(word: object) -> bool:
    return standard_name(word) in (*_FOR_TRAINING, *_HELD_OUT)


def split_in_path(path: str) -> str:
    """As in `train/metadata.csv` and `data/test-00000-of-00002.parquet`."""
    return standard_name(next(filter(is_split_name, re.findall("[A-Za-z]+", path)), None))


def with_val_split(options: Reading) -> Reading:
    """In a run, `--split` is about the training data alone."""
    return options.model_copy(update={"split": options.val_split or (() if options.train_data else options.split)})


class SplitChooser:
    """Says which samples to keep, and afterwards what became of the splits."""

    def __init__(self, origin: str, wanted: Sequence[str], is_for_evaluation: bool) -> None:
        self._origin = origin
        self._wanted = [standard_name(name) for names in wanted for name in re.split("[,+]", names)]
        self._is_for_evaluation = is_for_evaluation
        self._flag = "--split (--val-split in `train`)" if is_for_evaluation else "--split"
        self._counts: Counter[str] = Counter()

    def default_among(self, splits: Iterable[str]) -> None:
        """For a data set that keeps its splits in files of their own."""
        present = sorted(set(splits))
        usual = [name for name in (_HELD_OUT if self._is_for_evaluation else _FOR_TRAINING) if name in present]
        if usual and len(present) > 1 and not self._wanted:
            self._wanted = usual[:1]
            others = ", ".join(name or "files of no split" for name in present if name != usual[0])
            log.info(f"note: {self._origin} is read for its {usual[0]} split, without {others}. See {self._flag}.")

    def keeps(self, split: str) -> bool:
        """Of a sample, or a whole file."""
        self._counts[split] += 1
        return not self._wanted or split in self._wanted

    def report(self) -> None:
        found = ", ".join(name or "(none)" for name, _ in self._counts.most_common(10))
        if missing := [name for name in self._wanted if name not in self._counts]:
            raise InputError(f"{self._origin} has no split {missing[0]!r}. Give {self._flag} one of: {found}.")
        if not self._wanted and len(self._counts) > 1 and any(map(is_split_name, self._counts)):
            example = "test" if self._is_for_evaluation else "train"
            log.warning(
                f"All splits of {self._origin} are used together: {found}. Choose with {self._flag}, such as {example}."
            )

    def report_none(self) -> None:
        """For a source without splits."""
        if self._wanted:
            log.warning(f"{self._origin} has no splits, so {self._flag} has no effect on it.")
