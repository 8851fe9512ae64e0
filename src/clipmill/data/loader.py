"""The batches of a run, step by step."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from clipmill.config.naflex import NaFlexSchedule
from clipmill.contracts import Augmenting, Damage, Patching, Sampler, StepData, Transform
from clipmill.data.lane_sampler import LaneSampler
from clipmill.data.ramp import Ramp
from clipmill.data.workers import Loaded, load_in_order
from clipmill.distributed import DEFAULT_TIMEOUT
from clipmill.errors import DamagedSampleError, InputError, listing
from clipmill.liveness import note_progress
from clipmill.sources.records import Prefetcher, Record, Source, UnusableRecord
from clipmill.storage.node_cache import cancel_background

T = TypeVar("T")
_MAX_ATTEMPTS = 100


def read_rows(
    source: Source, sampler: Sampler, step: int, rows: range, use: Callable[[Record, int], T]
) -> Iterator[tuple[T, list[Damage]]]:
    """For each row, `use` of the first sound record, and the damaged ones that it stands in for."""
    refs = sampler.refs(step, rows)
    for planned, record in zip(refs, source.read([ref.record for ref in refs]), strict=True):
        ref, damaged = planned, []
        for attempt in range(_MAX_ATTEMPTS):
            try:
                if isinstance(record, UnusableRecord):
                    raise DamagedSampleError(record.reason)
                sample = use(record, ref.seed)
                break
            except DamagedSampleError as error:
                if not isinstance(record, UnusableRecord) or record.reason:
                    damaged.append(Damage(record.key, record.origin, str(error)))
            ref = sampler.substitute(planned, attempt)
            [record] = source.read([ref.record])
        else:
            examples = listing([damage.describe() for damage in dict.fromkeys(damaged)], 3)
            raise InputError(f"{_MAX_ATTEMPTS} samples in a row are unusable. Check the data and its flags:{examples}")
        note_progress()
        yield sample, damaged


@dataclass(frozen=True)
class StepLoader:
    source: Source
    sampler: Sampler
    transform: Transform
    ramp: Ramp | None = None
    is_repeatable: bool = True  # shards that are read in sequence give other records each time
    naflex: NaFlexSchedule | None = None

    def load(self, job: tuple[int, range]) -> Loaded:
        transform = self.transform
        if self.ramp:
            assert isinstance(transform, Augmenting)
            transform = transform.at_strength(self.ramp(job[0]))
        if self.naflex:
            assert isinstance(transform, Patching)
            transform = transform.at_shape(self.naflex.shape(job[0]))
        rows = list(read_rows(self.source, self.sampler, *job, transform.sample))
        # One entry for each row, so that the count estimates the damaged share of the data.
        return Loaded(transform.collate([sample for sample, _ in rows]), [d[0] for _, d in rows if d])

    @contextmanager
    def stream(
        self,
        steps: range,
        micro_rows: Sequence[range],
        workers: int,
        device: torch.device,
        timeout: float = DEFAULT_TIMEOUT,
        rows_at: Callable[[int], Sequence[range]] | None = None,
    ) -> Iterator[Iterator[StepData]]:
        """Yield an iterator over this rank's micro-batches, one list for each step.

        Where the batch size varies, `rows_at` gives each step as many ranges of its own.
        """
        jobs = ((step, rows) for step in steps for rows in (rows_at(step) if rows_at else micro_rows))
        load = partial(self._prefetch_and_load, steps)
        try:
            with load_in_order(
                load, jobs, workers, device, ahead=len(micro_rows), timeout=timeout, is_repeatable=self.is_repeatable
            ) as loaded:
                yield (_join(list(itertools.islice(loaded, len(micro_rows)))) for _ in steps)
        finally:
            cancel_background()

    def _prefetch_and_load(self, steps: range, job: tuple[int, range]) -> Loaded:
        if isinstance(self.sampler, LaneSampler) and isinstance(self.source, Prefetcher):
            (step, rows), most = job, self.sampler.steps_ahead
            # The lead grows from the launch's first step, which should not wait for the shards of later ones.
            done = step - steps.start
            due = steps[done + min(most, (done + 1) // 2) : done + 1 + min(most, (done + 2) // 2)]
            self.source.prefetch([record for later in due for record in self.sampler.records(later, rows)])
        return self.load(job)


def _join(parts: list[Loaded]) -> StepData:
    return StepData([part.batch for part in parts], [damage for part in parts for damage in part.damaged])
