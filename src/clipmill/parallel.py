"""Mapping a function over items in forked processes or in threads, in order."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from contextvars import copy_context
from multiprocessing import connection
from queue import SimpleQueue
from typing import Generic, TypeVar, cast

from clipmill.errors import ClipmillError

T = TypeVar("T")
R = TypeVar("R")

_POLL_SECONDS = 0.25
_worker_function: Callable[..., object]  # set in each forked worker
_loader_place = (0, 1)


def usable_cores() -> int:
    """Under a scheduler, that is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_in_order(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Only a few results are held at a time. The function is inherited, not pickled, so it may hold anything."""
    if workers <= 1:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    call = cast(Callable[[T], R], _call)
    try:
        for future in _submitted(lambda item: pool.submit(call, item), items, 3 * workers):
            yield _await_result(pool, future)
    except BrokenProcessPool:
        _kill_workers(pool)
        raise ClipmillError(
            "A worker process died. If memory ran out, use fewer workers; then run the command again."
        ) from None
    except BaseException:
        _kill_workers(pool)  # or leaving would wait for all that they have begun
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """For work that waits on a network."""
    if threads <= 1:
        yield from map(function, items)
        return
    with closing(_Threads(function, threads)) as pool:
        for future in _submitted(pool.submit, items, 2 * threads):
            yield future.result()


def loader_place() -> tuple[int, int]:
    """This process's number among its rank's data loader workers, and how many they are."""
    return _loader_place


def become_loader(number: int, count: int) -> None:
    global _loader_place
    _loader_place = number, count


def exit_with_parent() -> None:
    """Call this in a worker: one that is blocked on a pipe never notices that its parent was killed."""
    parent = multiprocessing.parent_process()

    def watch() -> None:
        while parent and os.getppid() == parent.pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _Threads(Generic[T, R]):
    """Daemons: Python would wait at exit for a `ThreadPoolExecutor` that retries a read which nobody wants any more."""

    def __init__(self, function: Callable[[T], R], most: int) -> None:
        self._function, self._most = function, most
        self._tasks: SimpleQueue[tuple[T, Future[R]] | None] = SimpleQueue()
        self._started = 0
        self._is_closed = False

    def submit(self, item: T) -> Future[R]:
        future: Future[R] = Future()
        self._tasks.put((item, future))
        if self._started < self._most:
            self._started += 1
            # In the caller's context, so that their progress counts as the caller's.
            threading.Thread(target=copy_context().run, args=[self._work], daemon=True).start()
        return future

    def close(self) -> None:
        self._is_closed = True
        for _ in range(self._started):
            self._tasks.put(None)

    def _work(self) -> None:
        while (task := self._tasks.get()) and not self._is_closed:
            item, future = task
            try:
                future.set_result(self._function(item))
            except BaseException as error:
                future.set_exception(error)
            del task, item, future  # a result may be large


def _submitted(submit: Callable[[T], Future[R]], items: Iterable[T], ahead: int) -> Iterator[Future[R]]:
    submitted = map(submit, items)
    pending = deque(itertools.islice(submitted, ahead))
    while pending:
        pending.extend(itertools.islice(submitted, 1))
        yield pending.popleft()


def _await_result(pool: ProcessPoolExecutor, future: Future[R]) -> R:
    """The pool itself overlooks a worker that dies while it writes a result."""
    while not wait([future], _POLL_SECONDS).done:
        if connection.wait([process.sentinel for process in pool._processes.values()], 0):
            raise BrokenProcessPool
    return future.result()


def _kill_workers(pool: ProcessPoolExecutor) -> None:
    for process in list(pool._processes.values()):
        process.kill()
    # While the pipe has a writer, the pool's thread would wait for the rest of a half-written result.
    pool._result_queue._writer.close()  # type: ignore[attr-defined]


def _start_worker(function: Callable[..., object]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()


def _call(item: object) -> object:
    return _worker_function(item)
