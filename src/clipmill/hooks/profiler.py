"""A PyTorch trace of a few steps."""

from pathlib import Path

from torch.profiler import profile

from clipmill.contracts import Hook, StepReport, TrainState
from clipmill.terminal import log

TRACE = "profile.json.gz"
_SETTLING_STEPS, _TRACED_STEPS = 3, 3


class ProfilerHook(Hook):
    """For the main rank's launch. A launch too short for it to settle is traced sooner."""

    def __init__(self, folder: Path | None, steps: range) -> None:
        self._path = folder and folder / TRACE
        self._first = steps.start + max(0, min(_SETTLING_STEPS, len(steps) - _TRACED_STEPS))
        self._profiler: profile | None = None

    def start(self, state: TrainState) -> None:
        if self._path and state.step == self._first:
            self._profiler = profile(record_shapes=True, acc_events=True)
            self._profiler.start()

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        if self._profiler and (state.step == self._first + _TRACED_STEPS or report.ends_launch):
            profiler, self._profiler = self._profiler, None
            profiler.stop()
            profiler.export_chrome_trace(str(self._path))
            log.info(
                f"the profiler trace of steps {self._first + 1:,} to {state.step:,} is in {TRACE}; open it with "
                "Perfetto"
            )
        elif not report.ends_launch:
            self.start(state)
