"""Ending a launch early: at a step, after a time, on a signal, or on the scheduler's warning."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from clipmill.cluster.mailbox import Mailbox
from clipmill.contracts import Hook, StepReport, TrainState
from clipmill.interruption import abandon_overdue_wait, accepting_stops, ask_to_stop, is_wait_overdue, stop_reason

# Outweighs any number of ranks' votes for `--max-train-minutes`, so that the sum tells the two apart.
_INTERRUPTED = 1 << 32
_POLL_SECONDS = 0.25
_has_wakeup_pipe = False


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
        closed = threading.Event()
        with accepting_stops(), _arrivals(numbers) if on_main_thread else nullcontext(list) as arrived:
            watcher = threading.Thread(target=self._watch, args=[closed, arrived], daemon=True)
            before = {number: signal.signal(number, self._note_signal) for number in numbers if on_main_thread}
            watcher.start()
            try:
                yield
            finally:
                closed.set()
                watcher.join()
                for number, handler in before.items():
                    signal.signal(number, handler)

    @property
    def is_in_a_hurry(self) -> bool:
        return self._interruption() is not None

    def note_work_left(self) -> None:
        """The launch ends because it was told to, so SLURM should run it again."""
        if self._mailbox:
            self._mailbox.note_interruption()

    def vote(self, report: StepReport) -> int:
        return _INTERRUPTED if self._interruption() else self._is_out_of_time()

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        if votes:
            otherwise = "--max-train-minutes" if self._is_out_of_time() else "another rank was told to stop"
            report.stop_reason = self._interruption() or otherwise
            if votes >= _INTERRUPTED and not report.is_final:
                self.note_work_left()
        elif state.step == self._after_step:
            report.stop_reason = "--stop-after-step"

    def _interruption(self) -> str | None:
        if self._mailbox and self._mailbox.is_asked_to_stop():
            ask_to_stop("SLURM's time warning")
        return stop_reason()

    def _watch(self, closed: threading.Event, arrived: Callable[[], list[signal.Signals]]) -> None:
        """Passes on signals that the main thread cannot handle yet, and ends its long waits."""
        while not closed.wait(_POLL_SECONDS):
            for number in arrived():
                ask_to_stop(number.name)
            if self._interruption() and is_wait_overdue():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _is_out_of_time(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _note_signal(self, number: int, _frame: object) -> None:
        abandon_overdue_wait()
        # Launchers repeat signals at once; a second Ctrl-C after a pause is a person who will not wait.
        if self._signal is None:
            self._signal, self._signalled_at = signal.Signals(number), time.monotonic()
            ask_to_stop(self._signal.name)
            with suppress(OSError):  # not through the log, whose locks the interrupted code may hold
                os.write(2, f"\n{self._signal.name}: saving a checkpoint of the last finished step\n".encode())
        elif number == self._signal == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            raise KeyboardInterrupt


@contextmanager
def _arrivals(numbers: list[signal.Signals]) -> Iterator[Callable[[], list[signal.Signals]]]:
    """Yields a function that lists the new ones. Python runs no handler while its main thread is in a collective."""
    global _has_wakeup_pipe
    reading, writing = os.pipe()
    for end in (reading, writing):
        os.set_blocking(end, False)
    with open(reading, "rb", buffering=0) as pipe, open(writing, "wb"):
        before, _has_wakeup_pipe = signal.set_wakeup_fd(writing, warn_on_full_buffer=False), True
        try:
            yield lambda: [signal.Signals(number) for number in pipe.read() or b"" if number in numbers]
        finally:
            signal.set_wakeup_fd(before)
            _has_wakeup_pipe = False


def _leave_wakeup_pipe() -> None:
    """Or a signal to a forked worker would pass for one to its parent."""
    if _has_wakeup_pipe:
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_leave_wakeup_pipe)
