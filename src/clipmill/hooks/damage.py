"""Accounting for the damaged samples that the loader replaced."""

from collections.abc import Callable

from clipmill.contracts import Hook, StepReport, TrainState
from clipmill.errors import InputError, listing
from clipmill.storage.journal import Journal
from clipmill.storage.urls import Place
from clipmill.terminal import log

# Early in a run, a few unlucky draws would exceed any share.
_ALLOWANCE = 10
_MAX_LOGGED = 20


class DamageHook(Hook):
    """Only the main rank has the `journal`, which users find at `place`."""

    def __init__(
        self, journal: Journal | None, place: Place, samples_at: Callable[[int], int], max_fraction: float
    ) -> None:
        self._journal = journal
        self._place = place
        self._samples_at = samples_at
        self._max_fraction = max_fraction
        self._logged: set[str] = set()

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        if not (damaged := report.damaged):
            return
        state.damaged_samples += len(damaged)
        descriptions = list(dict.fromkeys(damage.describe() for damage in damaged))
        if self._journal:
            self._journal.append(state.step, *(damage._asdict() for damage in damaged))
        for description in descriptions:
            if len(self._logged) < _MAX_LOGGED and description not in self._logged:
                self._logged.add(description)
                more = f" Further ones are listed only in {self._place}." if len(self._logged) == _MAX_LOGGED else ""
                log.warning(f"replaced {description}.{more}")
        seen = self._samples_at(state.step)
        if state.damaged_samples > self._max_fraction * seen + (_ALLOWANCE if self._max_fraction else 0):
            report.error = InputError(
                f"{state.damaged_samples:,} of the first {seen:,} samples are damaged, over "
                f"--max-damaged-fraction {self._max_fraction}:{listing(descriptions, 3)}\nAll are listed in "
                f"{self._place}. Raise the limit to continue, or fix the data for a new run."
            )
