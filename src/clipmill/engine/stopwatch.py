"""Where a rank's time goes, measured without waiting for the device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import torch

from clipmill.contracts import Activity

_Mark = Any  # seconds on the host's clock, or a CUDA event


class Stopwatch:
    """Adds up the time spent on anything but computing.

    On CUDA the marks are events in the stream, so a wait of the host counts only as far as it leaves the GPU idle.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self._started: tuple[Activity, _Mark] | None = None
        self._unread: deque[tuple[Activity, _Mark, _Mark]] = deque()

    def start(self, activity: Activity) -> None:
        self._started = self._started or (activity, self._mark())

    def stop(self) -> None:
        if self._started:
            self._unread.append((*self._started, self._mark()))
            self._started = None
        self._read()

    @contextmanager
    def during(self, activity: Activity | None) -> Iterator[None]:
        if activity is None:
            yield
            return
        self.start(activity)
        try:
            with torch.profiler.record_function(activity):
                yield
        finally:
            self.stop()

    def take(self) -> dict[Activity, float]:
        """The seconds since the last call, as far as the device has come."""
        self._read()
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds

    def _mark(self) -> _Mark:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _read(self) -> None:
        while self._unread and (not self._on_gpu or self._unread[0][2].query()):
            activity, start, end = self._unread.popleft()
            self._seconds[activity] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
