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
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar, cast

from clipmill.errors import ClipmillError

T = TypeVar("T")
R = TypeVar("R")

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
    try:
        yield from _results(pool, cast(Callable[[T], R], _call), items, 3 * workers)
    except BrokenProcessPool:
        raise ClipmillError(
            "A worker process died. If memory ran out, use fewer workers; then run the command again."
        ) from None
    except BaseException:
        for process in list(pool._processes.values()):  # or leaving would wait for all that they have begun
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """For work that waits on a network."""
    if threads <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from _results(pool, function, items, 2 * threads)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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


def _results(pool: Executor, function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    submitted = (pool.submit(function, item) for item in items)
    pending = deque(itertools.islice(submitted, ahead))
    while pending:
        pending.extend(itertools.islice(submitted, 1))
        yield pending.popleft().result()


def _start_worker(function: Callable[..., object]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()


def _call(item: object) -> object:
    return _worker_function(item)
