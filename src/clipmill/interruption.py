"""Cutting a long wait short once the job has been told to stop, so that it saves within the scheduler's grace time."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from clipmill.errors import ClipmillError

T = TypeVar("T")
GRACE_SECONDS = 2.0  # for a wait to end by itself


class Interrupted(ClipmillError):
    """The message says what told the job to stop."""


class _Abandoned(BaseException):
    """Not an `Exception`, which a decoder or a client would take for a fault of the data."""


@dataclass
class _Request:
    reason: str | None = None
    made_at: float = 0.0
    is_main_thread_waiting: bool = False
    ends_retries: bool = False


_request: _Request | None = None


@contextmanager
def accepting_stops() -> Iterator[None]:
    global _request
    _request = _Request()
    try:
        yield
    finally:
        _request = None


def ask_to_stop(reason: str) -> None:
    """From any thread or signal handler. The first reason stays."""
    if (request := _request) and request.reason is None:
        request.made_at, request.reason = time.monotonic(), reason


def stop_reason() -> str | None:
    return request.reason if (request := _request) else None


def raise_if_interrupted() -> None:
    if (request := _request) and _is_overdue(request):
        raise Interrupted(request.reason)


def interruptible(action: Callable[[], T]) -> T:
    """Run an action that may be dropped at any point, even inside a blocking call. It must not use collectives."""
    raise_if_interrupted()
    if not (request := _request) or threading.current_thread() is not threading.main_thread():
        return action()
    was_waiting = request.is_main_thread_waiting
    try:
        try:
            request.is_main_thread_waiting = True
            return action()
        finally:
            request.is_main_thread_waiting = was_waiting
    except _Abandoned:
        request.is_main_thread_waiting = was_waiting  # it may have struck in the line above
        raise Interrupted(request.reason) from None


def is_wait_overdue() -> bool:
    """If so, only a signal to the main thread can end it, with a handler that calls `abandon_overdue_wait`."""
    request = _request
    return request is not None and request.is_main_thread_waiting and _is_overdue(request)


def abandon_overdue_wait() -> None:
    if is_wait_overdue():
        raise _Abandoned


@contextmanager
def nothing_to_save() -> Iterator[None]:
    """No save is under way or due, so a stop may end the retries of every thread."""
    request = _request or _Request()
    request.ends_retries = True
    try:
        yield
    finally:
        request.ends_retries = False


def pause_before_retry(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if (request := _request) and request.ends_retries:
            raise_if_interrupted()
        time.sleep(min(left, 0.5))


def _is_overdue(request: _Request) -> bool:
    return request.reason is not None and time.monotonic() - request.made_at >= GRACE_SECONDS


def _forget_request() -> None:
    global _request
    _request = None


os.register_at_fork(after_in_child=_forget_request)
