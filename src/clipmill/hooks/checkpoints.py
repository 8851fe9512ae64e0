"""When to save, and what to keep."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from clipmill.checkpoint.background import Background
from clipmill.checkpoint.contents import RunFacts, Snapshot, capture
from clipmill.checkpoint.store import CheckpointStore
from clipmill.contracts import Hook, StepReport, TrainState
from clipmill.distributed import World
from clipmill.errors import ClipmillError
from clipmill.options.outputs import CheckpointOptions
from clipmill.schedules import Cadence
from clipmill.storage.urls import Place
from clipmill.terminal import log

_KEPT_BY_DEFAULT = 3


@dataclass
class CheckpointHook(Hook):
    """Training waits for the copy to host memory. The rest happens in the background, one save at a time."""

    activity = "saving"

    stores: Sequence[CheckpointStore]  # the run's own, then its mirror's
    facts: RunFacts
    options: CheckpointOptions
    is_sharded: bool
    by_epochs: Cadence
    is_kept_by_default: Callable[[int], bool]
    evaluations: Sequence[Cadence]
    background: Background
    world: World
    saved_step: int | None  # of the newest checkpoint in the stores
    # These two run on the main rank, in the background. If one raises, the save has failed.
    before_remote_write: Callable[[], None]
    on_save: Callable[[Place], object] | None  # once it is complete in every store
    _saved_at: float = field(init=False, default_factory=time.monotonic)

    def vote(self, report: StepReport) -> int:
        minutes = (time.monotonic() - self._saved_at) / 60
        return (
            self.background.has_failed  # the next save reports it
            or 0 < self.options.save_every_minutes <= minutes
            # An evaluation can outlast the grace that follows a signal, so it puts at most a minute at risk.
            or (minutes > 1 and any(cadence.is_due(report.step) for cadence in self.evaluations))
        )

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        every = self.options.save_every_steps
        due = votes or (every and state.step % every == 0) or self.by_epochs.is_due(state.step)
        # While steps keep failing the weights are suspect, and must not push sound checkpoints out.
        if report.ends_launch or (due and report.values["skipped_in_a_row"] < 2):
            self._start_save(state, is_best=False)
        if report.ends_launch:
            self.background.finish()

    def keep_as_best(self, state: TrainState) -> None:
        """Every rank calls this, once the step's scores are recorded."""
        if state.step != self.saved_step:
            self._start_save(state, is_best=True)
            return
        self.background.finish()
        conclude = partial(self._keep_and_prune, state.step, is_best=True)
        self.background.start(lambda world: world.on_main(conclude))

    def save_now(self, state: TrainState) -> None:
        """Every rank calls this, when the launch must end after this hook's turn."""
        if state.step != self.saved_step:
            self._start_save(state, is_best=False)
        self.background.finish()

    def _start_save(self, state: TrainState, *, is_best: bool) -> None:
        self.background.finish()
        with self.world.timed(f"copying the state of step {state.step:,}"):
            snapshot = capture(state, self.facts, self.world, sharded=self.is_sharded)
        self.background.start(partial(self._save, snapshot, is_best))
        self.saved_step, self._saved_at = state.step, time.monotonic()

    def _save(self, snapshot: Snapshot, is_best: bool, world: World) -> None:
        world.on_main(partial(_require_finite, snapshot))
        own, step = self.stores[0], snapshot.step
        for store in self.stores:
            if store is not own or store.is_remote:
                world.on_main(self.before_remote_write)
            if store is own:
                store.save(snapshot, world)
            else:
                store.copy_in(own.path_of(step), step, world)
            log.info(f"saved {store.path_of(step)}")
        world.on_main(partial(self._conclude, snapshot, is_best))

    def _conclude(self, snapshot: Snapshot, is_best: bool) -> None:
        if self.on_save:
            self.on_save(self.stores[0].path_of(snapshot.step))
        self._keep_and_prune(snapshot.step, is_best=is_best)

    def _keep_and_prune(self, step: int, *, is_best: bool) -> None:
        if is_best:
            self.before_remote_write()  # the next launch goes by the scores that it finds beside the checkpoints
            for store in self.stores:
                store.make_best(step)
        if self.options.keep_checkpoints != 0:
            for store in self.stores:
                store.prune(self.options.keep_checkpoints or _KEPT_BY_DEFAULT, self._is_permanent)

    def _is_permanent(self, step: int) -> bool:
        is_origin = any(str(store.path_of(step)) == self.facts.origin for store in self.stores)
        return is_origin or (self.options.keep_checkpoints is None and step > 0 and self.is_kept_by_default(step))


def _require_finite(snapshot: Snapshot) -> None:
    # Extremes show NaN and infinity without another copy of the weights.
    weights = [snapshot.contents["state_dict"][name] for name in snapshot.parameter_names]
    if not torch.stack([bound for weight in weights for bound in weight.aminmax()]).isfinite().all():
        raise ClipmillError(
            f"The weights at step {snapshot.step} are not finite, and were not saved. Earlier checkpoints are "
            "intact. Try a lower learning rate (--lr)."
        )
