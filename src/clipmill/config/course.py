"""The course of a run that changes on the way: its parent, its phases and its orders of the data."""

import json
import re
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from clipmill.errors import InputError, first_line
from clipmill.options.yaml_files import read_options
from clipmill.schedules import BatchSizes, Cadence, Schedule
from clipmill.storage.files import entries_of, on_disk, open_stream
from clipmill.storage.urls import Place

COURSE = "course.json"
FORMAT_VERSION = 1
_STEP = re.compile(r"step_(\d+)\.pt(/weights\.pt)?$")
_Options = dict[str, Any]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Lanes(_Stored):
    count: int
    block: int
    batch_size: int


class DataOrder(_Stored):
    """All that decides which samples come, from `first_sample` of the run until the next order begins."""

    first_sample: int
    ids: list[str]  # of the sources, by their contents
    sizes: list[int]
    factors: list[float] | None
    seed: int
    read_run: int
    lanes: Lanes | None

    def goes_on_as(self, other: Self) -> bool:
        return self.model_copy(update={"first_sample": other.first_sample}) == other


class Phase(_Stored):
    """Steps with one set of options. A run without `phases:` has one, from step 0."""

    first_step: int  # the steps before it
    first_sample: int  # likewise
    last_step: int
    batch_size: int | BatchSizes  # under NaFlex, it depends on the step
    sample_offset: int  # what earlier batches of other sizes add, compared with having had these from step 0
    order_count: int  # of the run's orders that have begun
    options: _Options
    schedule: Schedule
    saving: Cadence

    @property
    def samples(self) -> int:
        return self.samples_at(self.last_step) - self.first_sample

    def samples_at(self, step: int) -> int:
        return BatchSizes.of(self.batch_size).samples_in(step) + self.sample_offset


class Parent(_Stored):
    named: str  # by --continue-from
    checkpoint: str
    step: int
    options: _Options  # that this run takes over where it gives none
    shares_phases: bool  # if so, this run goes on within the parent's phases


class Course(_Stored):
    version: int = FORMAT_VERSION
    parent: Parent | None
    options: _Options  # of the whole run, as in `config.yaml`
    first_model: _Options  # the sizes and the loss of the model before step 1
    phases: list[Phase]
    orders: list[DataOrder]

    @property
    def is_plain(self) -> bool:
        """If so, it follows from the run's options, and is not stored."""
        first = self.phases[0]
        is_even = isinstance(first.batch_size, int)
        return is_even and not (self.parent or self.options.get("phases") or first.schedule.rewarmup_step)

    @property
    def total_samples(self) -> int:
        return self.phases[-1].samples_at(self.phases[-1].last_step)

    def number_at(self, step: int) -> int:
        """Of the phase that took the step, counted from 0."""
        return next((n for n, phase in enumerate(self.phases) if step <= phase.last_step), len(self.phases) - 1)

    def keeps_checkpoint_of(self, step: int) -> bool:
        """By default, the ends of epochs and of earlier phases stay."""
        phase = self.phase_at(step)
        return phase.saving.is_due(step) or (step == phase.last_step and phase is not self.phases[-1])

    def phase_at(self, step: int) -> Phase:
        return self.phases[self.number_at(step)]


def first_sample_of_data(orders: list[DataOrder]) -> int:
    """Where the last order's sources came together. Epochs count from there."""
    while len(orders) > 1 and set(orders[-2].ids) == set(orders[-1].ids):
        orders = orders[:-1]
    return orders[-1].first_sample


def read_course(run: Place) -> Course | None:
    """None for a run that never changed on the way."""
    if not (path := run / COURSE).is_file():
        return None
    with open_stream(path) as file:
        try:
            stored = json.load(file)
            if isinstance(stored, dict) and stored.get("version") != FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer clipmill. Upgrade to read it.")
            return Course.model_validate(stored)
        except (ValueError, ValidationError) as error:
            raise InputError(f"{path} is damaged ({first_line(error)}). Delete it; training writes it again.") from None


def options_of_run(run: Place, checkpoint: Place | None = None) -> _Options:
    """Those of a checkpoint's phase. That is the newest one's, unless its name or its link tells another step."""
    with on_disk(run / "config.yaml") as file:
        written = read_options(file)
    if not written.get("phases") or not (course := read_course(run)):
        return written
    saved = [entry.name for entry in entries_of(run / "checkpoints")] if (run / "checkpoints").is_dir() else []
    named = checkpoint and _STEP.search(str(checkpoint.resolve()))
    steps = [named] if named else filter(None, map(_STEP.fullmatch, saved))
    return course.phase_at(max((int(match[1]) for match in steps), default=0)).options
