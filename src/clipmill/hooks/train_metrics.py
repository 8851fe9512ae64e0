"""The training metrics, and the lines and the bar that show them."""

import time
from collections.abc import Callable

from clipmill.contracts import Hook, StepReport, TrainState
from clipmill.hooks.loggers import LogMetrics
from clipmill.hooks.throughput import Throughput, describe_throughput
from clipmill.terminal import duration, log


class MetricsHook(Hook):
    def __init__(
        self,
        record: LogMetrics,
        advance: Callable[[int], None],
        pace: Throughput,
        every: int,
        samples_at: Callable[[int], int],
        total_steps: int,
    ) -> None:
        self._pace = pace
        self._record = record
        self._advance = advance
        self._every = every
        self._samples_at = samples_at
        self._total_steps = total_steps

    def start(self, state: TrainState) -> None:
        self._since_step, self._since_time, self._data_wait = state.step, time.perf_counter(), 0.0

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        self._advance(1)
        self._data_wait += report.data_wait
        if state.step % self._every and not report.ends_launch:
            return
        values = report.values  # first, so that the clock includes the device's work
        steps = state.step - self._since_step
        seconds_a_step = (time.perf_counter() - self._since_time) / steps
        seen = self._samples_at(state.step)
        rate, data_wait = (seen - self._samples_at(self._since_step)) / steps / seconds_a_step, self._data_wait / steps
        self.start(state)
        shares, flops = self._pace.measure(steps * seconds_a_step, steps * report.flops)
        self._record(
            state.step,
            {
                "samples_seen": seen,
                **{name: value for name, value in values.items() if name != "skipped_in_a_row"},
                "lr": report.lr,
                "samples_per_second": rate,
                "data_wait": data_wait,
                **{f"time/{name}": share for name, share in shares.items()},
                "flops_per_second": flops,
                "skipped_steps": int(values["skipped_steps"]),
                "damaged_samples": state.damaged_samples,
            },
        )
        log.info(
            f"step {state.step}/{self._total_steps}  loss {values['loss']:.4f}  lr {report.lr:.2e}  "
            f"grad norm {values['grad_norm']:.3g}  {rate:,.1f} samples/s  {describe_throughput(shares, flops)}  "
            f"{duration((self._total_steps - state.step) * seconds_a_step)} left"
        )
