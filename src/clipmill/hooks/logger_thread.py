"""Runs a logger in a thread of its own, so that neither its errors nor its hangs reach the training loop."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from clipmill.errors import InputError, first_line
from clipmill.terminal import log

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

PATIENCE_SECONDS = 30.0  # for a logger to start, and to finish
FIRST_RETRY_SECONDS = 60.0
_MOST_WAITING = 10_000  # beyond that, the oldest values are dropped


class Logger(Protocol[T_contra]):
    name: str

    def open(self) -> None:
        """May be called again after it has failed. An `InputError` at the first call ends the launch."""

    def record(self, step: int, values: T_contra) -> None: ...

    def close(self, has_failed: bool) -> None: ...

    def abandon(self) -> None:
        """Let the process exit. Called from another thread, if `close` was not reached or did not end well."""


class LoggerThread(Generic[T]):
    def __init__(self, logger: Logger[T]) -> None:
        self._logger = logger
        self._waiting: deque[tuple[int, T]] = deque(maxlen=_MOST_WAITING)
        self._changed = threading.Condition()
        self._has_tried, self._is_over = threading.Event(), threading.Event()
        self._refusal: InputError | None = None
        self._launch_has_failed = False
        self._has_closed = False
        self._warnings: set[str] = set()
        self._thread = threading.Thread(target=self._run, name=logger.name, daemon=True)

    def __enter__(self) -> Callable[[int, T], None]:
        # Waiting keeps the logger's imports and subprocesses clear of the forks of the loader.
        self._thread.start()
        if not self._has_tried.wait(PATIENCE_SECONDS):
            self._warn(f"has not started in {PATIENCE_SECONDS:.0f} s")
        if self._refusal:
            raise self._refusal
        return self._record

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._launch_has_failed = kind is not None
        with self._changed:
            self._is_over.set()
            self._changed.notify()
        self._thread.join(PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._warn(f"has not finished in {PATIENCE_SECONDS:.0f} s")
        if not self._has_closed:
            abandoning = threading.Thread(target=self._abandon, daemon=True)
            abandoning.start()
            abandoning.join(1)

    def _record(self, step: int, values: T) -> None:
        if len(self._waiting) == _MOST_WAITING:
            self._warn("is not keeping up, and loses its oldest values")
        with self._changed:
            self._waiting.append((step, values))
            self._changed.notify()

    def _run(self) -> None:
        if not self._open():
            return
        while entry := self._next():
            try:
                self._logger.record(*entry)
            except Exception as error:
                self._warn("failed to log", error)
        try:
            self._logger.close(self._launch_has_failed)
            self._has_closed = True
        except Exception as error:
            self._warn("failed to finish", error)

    def _open(self) -> bool:
        pause = FIRST_RETRY_SECONDS
        while True:
            try:
                self._logger.open()
                return True
            except Exception as error:
                if isinstance(error, InputError) and not (self._has_tried.is_set() or self._warnings):
                    self._refusal = error
                    return False
                if not self._is_over.is_set():
                    self._warn("did not start, and will be tried again", error)
            finally:
                self._has_tried.set()
            if self._is_over.wait(pause):
                return False
            pause *= 2

    def _next(self) -> tuple[int, T] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_over.is_set())
            return self._waiting.popleft() if self._waiting else None

    def _abandon(self) -> None:
        with suppress(Exception):  # there has been a warning
            self._logger.abandon()

    def _warn(self, what: str, error: Exception | None = None) -> None:
        if what not in self._warnings:
            self._warnings.add(what)
            cause = f" ({first_line(error)})" if error else ""
            log.warning(
                f"{self._logger.name} {what}{cause}. Training is not affected; the numbers are in metrics.jsonl."
            )
