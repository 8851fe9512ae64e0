"""Signs of progress, by which a watcher tells slow work from hung work.

They count only for the context that makes them, so that a busy thread cannot hide a stuck one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import c_uint64 as Counter

__all__ = ["Counter", "count_all_threads_in", "counted_in", "note_progress"]

_of_context: ContextVar[Counter] = ContextVar("progress")
_of_process = Counter()


def note_progress() -> None:
    """Call this for each piece of a long task, such as a batch, a chunk of a file or a retry."""
    _of_context.get(_of_process).value += 1


@contextmanager
def counted_in(counter: Counter) -> Iterator[None]:
    token = _of_context.set(counter)
    try:
        yield
    finally:
        _of_context.reset(token)


def count_all_threads_in(counter: Counter) -> None:
    """For a process that has one task."""
    global _of_process
    _of_process = counter
    _of_context.set(counter)
