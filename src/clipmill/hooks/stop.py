"""Ending a launch early: at a step, after a time, on a signal, or on the scheduler's warning."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from clipmill.cluster.mailbox import Mailbox
from clipmill.contracts import Hook, StepReport, TrainState

# Outweighs any number of ranks' votes for `--max-train-minutes`, so that the sum tells the two apart.
_INTERRUPTED = 1 << 32


class StopHook(Hook):
    def __init__(self, after_step: int | None, minutes: float | None) -> None:
        self._after_step = after_step
        self._deadline = None if minutes is None else time.monotonic() + 60 * minutes
        self._signal: signal.Signals | None = None
        self._signalled_at = 0.0
        self._mailbox = Mailbox.find()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Python gives signals to the main thread only; elsewhere they stay the caller's business."""
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note_signal) for number in numbers if on_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @property
    def is_in_a_hurry(self) -> bool:
        return self._interruption() is not None

    def vote(self, report: StepReport) -> int:
        return _INTERRUPTED if self._interruption() else self._is_out_of_time()

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        if votes:
            otherwise = "--max-train-minutes" if self._is_out_of_time() else "another rank was told to stop"
            report.stop_reason = self._interruption() or otherwise
            if votes >= _INTERRUPTED and self._mailbox and not report.is_final:
                self._mailbox.note_interruption()
        elif state.step == self._after_step:
            report.stop_reason = "--stop-after-step"

    def _interruption(self) -> str | None:
        if self._signal is not None:
            return self._signal.name
        return "SLURM's time warning" if self._mailbox and self._mailbox.is_asked_to_stop() else None

    def _is_out_of_time(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _note_signal(self, number: int, _frame: object) -> None:
        # Launchers repeat signals at once; a second Ctrl-C after a pause is a person who will not wait.
        if self._signal is None:
            self._signal, self._signalled_at = signal.Signals(number), time.monotonic()
            with suppress(OSError):  # not through the log, whose locks the interrupted code may hold
                os.write(2, f"\n{self._signal.name}: saving a checkpoint after this step\n".encode())
        elif number == self._signal == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            raise KeyboardInterrupt
