"""The training loop."""

import time
from collections.abc import Iterator, Sequence

from clipmill.contracts import Hook, StepData, StepReport, TrainState
from clipmill.distributed import World
from clipmill.engine.stopwatch import Stopwatch
from clipmill.engine.update import Update
from clipmill.errors import ClipmillError
from clipmill.schedules import Schedule


def run_steps(
    state: TrainState,
    update: Update,
    data: Iterator[StepData],
    schedule: Schedule,
    hooks: Sequence[Hook],
    world: World,
    last_step: int | None = None,  # of the phase
) -> str | None:
    """Train until the data ends, or until a hook gives a reason to stop, which is returned."""
    for hook in reversed(hooks):  # so that the first hooks' clocks leave out an opening evaluation
        hook.start(state)
    stopwatch, flops = update.grad_cache.stopwatch, None
    upcoming, data_wait = _fetch(data, world, stopwatch, state.step + 1)
    while isinstance(upcoming, StepData):
        micro_batches, damaged = upcoming
        lr = schedule(state.step)
        with world.timed(f"computing step {state.step + 1:,}"):
            flops = update.grad_cache.count_flops(micro_batches[0], state.step) if flops is None else flops
            scalars = update(micro_batches, state.step, lr)
        state.step += 1
        report = StepReport(state.step, scalars, lr, data_wait, flops, state.step == schedule.total_steps, damaged)
        # Fetched before the vote, so that one rank's read error lets all of them save.
        upcoming, data_wait = _fetch(data, world, stopwatch, state.step + 1)
        report.ends_phase = state.step == (last_step or schedule.total_steps)
        failure = upcoming if isinstance(upcoming, ClipmillError) else None
        with world.timed(f"ending step {state.step:,}"), stopwatch.during("communication"):
            failures, *votes = world.sum_on_host([failure is not None, *(hook.vote(report) for hook in hooks)])
        if failures:
            report.error = next(filter(None, world.gather(failure)))
        for hook, total in zip(hooks, votes, strict=True):
            with stopwatch.during(hook.activity):
                hook.after_step(state, report, total)
        if report.error:
            raise report.error
        if report.stop_reason and not report.is_final:
            return report.stop_reason
    if upcoming is not None:
        raise upcoming
    return None


def _fetch(
    data: Iterator[StepData], world: World, stopwatch: Stopwatch, step: int
) -> tuple[StepData | ClipmillError | None, float]:
    asked = time.perf_counter()
    try:
        with world.timed(f"loading the data of step {step:,}"), stopwatch.during("data"):
            return next(data, None), time.perf_counter() - asked
    except ClipmillError as error:
        return error, 0.0
