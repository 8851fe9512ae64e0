"""The training loop."""

import time
from collections import deque
from collections.abc import Iterator, Sequence

from clipmill.contracts import Hook, StepData, StepReport, TrainState
from clipmill.distributed import World
from clipmill.engine.stopwatch import Stopwatch
from clipmill.engine.update import Update
from clipmill.engine.votes import open_ballot_box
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
    """Train until the data ends, or until a hook gives a reason to stop, which is returned.

    A step's vote covers the reading of the next step's data, so that one rank's read error lets all of them save.
    Several ranks read one step further ahead and vote before the step, which hides the time that the vote takes.
    """
    with open_ballot_box(world) as ballot_box:
        for hook in reversed(hooks):  # so that the first hooks' clocks leave out an opening evaluation
            hook.start(state)
        stopwatch, flops = update.grad_cache.stopwatch, None
        votes_early = world.size > 1
        upcoming = deque([_fetch(data, world, stopwatch, state.step + 1)])

        def read_ahead() -> None:
            if not upcoming or isinstance(upcoming[-1][0], StepData):
                upcoming.append(_fetch(data, world, stopwatch, state.step + len(upcoming) + 1))

        def vote(report: StepReport) -> None:
            following, _ = upcoming[0]
            read_error = following if isinstance(following, ClipmillError) else None
            ballot_box.cast([hook.vote(report) for hook in hooks], report.damaged, read_error)

        if votes_early:
            read_ahead()
        while True:
            current, data_wait = upcoming.popleft()
            if current is None:
                return None
            if isinstance(current, ClipmillError):
                raise current
            step, lr = state.step + 1, schedule(state.step)
            report = StepReport(step, {}, lr, data_wait, 0.0, step == schedule.total_steps, current.damaged)
            report.ends_phase = step == (last_step or schedule.total_steps)
            if votes_early:
                vote(report)
            with world.timed(f"computing step {step:,}"):
                if flops is None:
                    flops = update.grad_cache.count_flops(current.micro_batches[0], state.step)
                report.scalars, report.flops = update(current.micro_batches, state.step, lr), flops
            state.step = step
            del current  # so that the device holds the data of two steps at most
            read_ahead()
            if not votes_early:
                vote(report)
            with world.timed(f"ending step {step:,}"), stopwatch.during("communication"):
                result = ballot_box.result()
            report.damaged, report.error = result.damaged_in_order(), result.read_error
            for hook, votes in zip(hooks, result.votes, strict=True):
                with stopwatch.during(hook.activity):
                    hook.after_step(state, report, votes)
            if report.error:
                raise report.error
            if report.stop_reason and not report.is_final:
                return report.stop_reason


def _fetch(
    data: Iterator[StepData], world: World, stopwatch: Stopwatch, step: int
) -> tuple[StepData | ClipmillError | None, float]:
    asked = time.perf_counter()
    try:
        with world.timed(f"loading the data of step {step:,}"), stopwatch.during("data"):
            return next(data, None), time.perf_counter() - asked
    except ClipmillError as error:
        return error, 0.0
