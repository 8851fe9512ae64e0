"""What a run folder says about its run."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from clipmill.config.course import Course, read_course
from clipmill.errors import InputError
from clipmill.options.yaml_files import read_options
from clipmill.report.gallery import Gallery, read_gallery
from clipmill.report.launches import Launch, read_launches
from clipmill.scores import PREFIX
from clipmill.storage.files import on_disk
from clipmill.storage.journal import DAMAGED, METRICS, PARENT_METRICS, REJECTED, Journal, read_json_lines
from clipmill.storage.urls import Place

WAITING = "waiting"  # the share of the time, which is worked out from `data_wait`
_EXAMPLES = 8


@dataclass
class Series:
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Skipped:
    """Samples that training did not use."""

    count: int
    examples: list[tuple[str, str, str]]  # what became of it, where it is, and why


@dataclass(frozen=True)
class History:
    name: str
    options: dict[str, object]
    series: dict[str, Series]  # by the keys of `metrics.jsonl`, without nulls
    launches: list[Launch]
    skipped: Skipped
    gallery: Gallery | None
    course: Course | None = None

    @property
    def step(self) -> int:
        return _last_step(self.series)

    @property
    def batch_sizes(self) -> set[int]:
        seen = self.series.get("samples_seen", Series())
        points = itertools.pairwise([(0, 0.0), *zip(seen.steps, seen.values, strict=True)])
        return {round((count - before) / (step - first)) for (first, before), (step, count) in points if step > first}

    @property
    def changes(self) -> list[int]:
        """The steps after which it left its parent, or a phase began."""
        course = self.course
        steps = [phase.first_step for phase in course.phases[1:]] if course else []
        return [course.parent.step, *steps] if course and course.parent else steps

    def samples_at(self, steps: list[int]) -> list[float]:
        """Every phase ends with a line of metrics, so the count grows evenly between lines."""
        seen = self.series.get("samples_seen", Series())
        return np.interp(steps, [0, *seen.steps], [0, *seen.values]).tolist()

    @property
    def metric_names(self) -> list[str]:
        return [name.removeprefix(PREFIX) for name in self.series if name.startswith(PREFIX)]

    def last(self, key: str) -> float | None:
        return self.series[key].values[-1] if key in self.series else None


def read_history(folder: Place, name: str) -> History:
    config = folder / "config.yaml"
    options = {}
    if config.is_file():
        with on_disk(config) as path:
            options = read_options(path)
    elif not (folder / METRICS).is_file():
        raise InputError(f"{folder} has no config.yaml and no {METRICS}. Give a run folder: <output-dir>/<name>.")
    series = _read_series(folder)
    gallery = read_gallery(folder, _last_step(series))
    return History(name, options, series, read_launches(folder), _read_skipped(folder), gallery, read_course(folder))


def _read_series(folder: Place) -> dict[str, Series]:
    found: dict[str, Series] = defaultdict(Series)
    last_step, last_seen = 0, 0
    for line in itertools.chain(Journal(folder / PARENT_METRICS).entries(), Journal(folder / METRICS).entries()):
        step = line.pop("step")
        numbers = {key: value for key, value in line.items() if type(value) in (int, float) and math.isfinite(value)}
        if "data_wait" in numbers and "samples_per_second" in numbers and numbers.get("samples_seen", 0) > last_seen:
            steps_a_second = numbers["samples_per_second"] * (step - last_step) / (numbers["samples_seen"] - last_seen)
            numbers[WAITING] = min(1.0, numbers.pop("data_wait") * steps_a_second)
            last_step, last_seen = step, numbers["samples_seen"]
        for key, value in numbers.items():
            series = found[key]
            series.steps.append(step)
            series.values.append(value)
    return dict(found)


def _last_step(series: dict[str, Series]) -> int:
    return max((each.steps[-1] for each in series.values()), default=0)


def _read_skipped(folder: Place) -> Skipped:
    replaced = (
        (f"{line.get('key')} in {line.get('origin')}", str(line.get("reason")))
        for line in Journal(folder / DAMAGED).entries()
    )
    left_out = (
        (str(line["where"]), str(line["reason"]))
        for line in read_json_lines(folder / REJECTED)
        if "where" in line and "reason" in line
    )
    count, examples = 0, []
    for fate, samples in (("replaced", replaced), ("left out", left_out)):
        first = Counter[tuple[str, str]]()
        for sample in samples:
            count += 1
            if sample in first or len(first) < _EXAMPLES:
                first[sample] += 1
        examples += [(fate, f"{where} ({n:,} times)" if n > 1 else where, why) for (where, why), n in first.items()]
    return Skipped(count, examples)
