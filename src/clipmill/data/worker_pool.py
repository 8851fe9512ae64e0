"""Loader processes that are replaced when they die or hang.

Each has pipes of its own, and they share no lock. torch's `DataLoader` has one queue for all results, which a worker
that is killed while it writes leaves locked and half full.
"""

import itertools
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.util import get_temp_dir
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
import torch.multiprocessing  # which makes pickling put tensors in shared memory

from clipmill.distributed_env import rank_from_env
from clipmill.errors import ClipmillError, first_line
from clipmill.interruption import raise_if_interrupted
from clipmill.liveness import Counter, count_all_threads_in, note_progress
from clipmill.parallel import become_loader, exit_with_parent
from clipmill.terminal import is_first_process, log
from clipmill.torch_private import ExceptionWrapper, pose_as_loader_worker

Job = TypeVar("Job")
Result = TypeVar("Result")
# These reach the whole process group. The trainer alone answers them, and needs its workers until it has saved.
_TRAINERS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}
_MOST_LOSSES = 3  # in a row
_RESULTS_TO_RECOVER = 20  # after which a worker's earlier losses are forgotten
_CHECKS = 10  # of a worker within the pool's patience
_POLL_SECONDS = 0.25
_SECONDS_TO_EXIT = 5  # a process that waits for a hung disk outlives SIGKILL
_CAUSES = {
    "SIGKILL": "Memory has probably run out. Lower --workers or --batch-size, or ask for more memory",
    "SIGBUS": "/dev/shm is probably full. Enlarge it (Docker's --shm-size), or lower --workers",
}
_CRASH = "A library probably crashes on one of these samples. With --workers 0, PYTHONFAULTHANDLER=1 shows where"
_HANG = "A disk or the code that reads a sample probably hangs. If a batch can take so long, raise --rank-timeout"
_LIMITS = "Check the free memory and the limit on open files (ulimit -n), or lower --workers"


class _Cut(NamedTuple):
    """No more results come from this worker."""

    error: Exception | None  # None if it hangs


class _Worker(Generic[Job, Result]):
    """A process, and the two threads that talk to it, so that the caller never blocks on a pipe."""

    def __init__(self, pool: "WorkerPool[Job, Result]", number: int) -> None:
        context = (
            multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
        )
        self.jobs: SimpleQueue[tuple[Job] | None] = SimpleQueue()
        self.results: SimpleQueue[Result | ClipmillError | ExceptionWrapper | _Cut] = SimpleQueue()
        self.progress, self.idle_turns = context.RawValue(Counter), context.RawValue(Counter)
        self.last_signs, self.silent_checks = 0, 0
        (their_jobs, our_jobs), (our_results, their_results) = context.Pipe(), context.Pipe()
        signs = _Signs(self.progress, self.idle_turns, pool.patience / _CHECKS)
        arguments = (pool.load, number, pool.count, their_jobs, their_results, signs)
        self.process = context.Process(target=_work, args=arguments, daemon=True)
        # The worker inherits the mask, which protects it until it ignores these signals.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINERS_SIGNALS)
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            their_jobs.close()
            their_results.close()
        self._threads = [
            threading.Thread(target=self._send, args=[our_jobs], daemon=True),
            threading.Thread(target=self._receive, args=[our_results, pool.on_arrival], daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def end(self) -> None:
        self.process.kill()
        self.jobs.put(None)
        self.process.join(_SECONDS_TO_EXIT)
        for thread in self._threads:
            thread.join(_SECONDS_TO_EXIT)

    def _send(self, connection: Connection) -> None:
        with connection, suppress(OSError):  # the other thread notices too
            for (job,) in iter(self.jobs.get, None):
                connection.send(job)

    def _receive(self, connection: Connection, on_arrival: Callable[[Result], Result]) -> None:
        with connection:
            try:
                while True:
                    answer = connection.recv()
                    is_error = isinstance(answer, ClipmillError | ExceptionWrapper)
                    self.results.put(answer if is_error else on_arrival(answer))
                    del answer
            except Exception as error:
                self.results.put(_Cut(error))


@dataclass
class _Slot(Generic[Job, Result]):
    """A worker's place, which outlasts the worker."""

    number: int
    worker: _Worker[Job, Result]
    unanswered: deque[Job] = field(default_factory=deque)
    losses: int = 0
    results_since_a_loss: int = 0


class WorkerPool(Generic[Job, Result]):
    """Jobs go to the workers in turn. One that shows no progress for `patience` seconds counts as dead.

    `on_arrival` is applied to each result in a thread of this process. Unless `is_repeatable`, what `load` gives
    depends on its earlier calls, so a lost worker is an error.
    """

    def __init__(
        self,
        load: Callable[[Job], Result],
        count: int,
        patience: float,
        on_arrival: Callable[[Result], Result],
        *,
        is_repeatable: bool,
    ) -> None:
        self.load, self.count, self.patience, self.on_arrival = load, count, patience, on_arrival
        self._is_repeatable = is_repeatable
        self._slots: list[_Slot[Job, Result]] = []
        self._closed = threading.Event()

    def start(self, jobs: Iterable[Job], ahead: int) -> Iterator[Result]:
        """Each worker is given `ahead` jobs at once."""
        get_temp_dir()  # for the workers' sockets. A folder of their own would outlive them
        for number in range(self.count):
            self._slots.append(_Slot(number, _Worker(self, number)))
        threading.Thread(target=self._kill_hung_workers, daemon=True).start()
        given = (_give(slot, job) for slot, job in zip(itertools.cycle(self._slots), jobs))
        return self._in_order(deque(itertools.islice(given, ahead * self.count)), given)

    def close(self) -> None:
        self._closed.set()
        for slot in self._slots:
            slot.worker.process.kill()
        for slot in self._slots:
            slot.worker.end()
        self._slots = []

    def _in_order(self, due: deque[_Slot[Job, Result]], given: Iterator[_Slot[Job, Result]]) -> Iterator[Result]:
        while due:
            result = self._result_of(due.popleft())
            due.extend(itertools.islice(given, 1))
            yield result

    def _result_of(self, slot: _Slot[Job, Result]) -> Result:
        while isinstance(answer := _await_answer(slot.worker), _Cut):
            self._replace(slot, answer)
        slot.unanswered.popleft()
        slot.results_since_a_loss += 1
        if isinstance(answer, ExceptionWrapper):
            raise answer.reraise()
        if isinstance(answer, ClipmillError):
            raise answer
        return answer

    def _replace(self, slot: _Slot[Job, Result], cut: _Cut) -> None:
        fate, advice = self._diagnose(slot.worker, cut)
        slot.worker.end()
        slot.losses = 1 if slot.results_since_a_loss >= _RESULTS_TO_RECOVER else slot.losses + 1
        slot.results_since_a_loss = 0
        rank = f" of rank {place.rank} on {socket.gethostname()}" if (place := rank_from_env()) else ""
        what = f"Loader worker {slot.number} (process {slot.worker.process.pid}{rank}) {fate}"
        if not self._is_repeatable:
            raise ClipmillError(f"{what}, and its place in shards that are read in sequence is lost. {advice}.")
        if slot.losses >= _MOST_LOSSES:
            raise ClipmillError(f"{what}, and is the last of {slot.losses} lost in a row. {advice}.")
        try:
            slot.worker = _Worker(self, slot.number)
        except OSError as error:
            raise ClipmillError(f"{what}, and no new one can start ({error.strerror}). {_LIMITS}.") from None
        _warn(f"{what}. A new one makes its batches again.")
        note_progress()
        for job in slot.unanswered:
            slot.worker.jobs.put((job,))

    def _diagnose(self, worker: _Worker[Job, Result], cut: _Cut) -> tuple[str, str]:
        if cut.error is None:
            return f"made no progress for {self.patience:g} s", _HANG
        worker.process.join(_SECONDS_TO_EXIT)  # its pipes close a moment before it is gone
        if (code := worker.process.exitcode) is None:  # the fault is in this process
            cause = f"{type(cut.error).__name__}: {first_line(cut.error)}"
            raise ClipmillError(f"Cannot take a batch from a loader worker ({cause}). {_LIMITS}.") from cut.error
        if code >= 0:
            return f"exited with code {code}", _CRASH
        name = signal.Signals(-code).name
        return f"was killed by {name}", _CAUSES.get(name, _CRASH)

    def _kill_hung_workers(self) -> None:
        """Also those that nobody is waiting for, since one may hold a lock that another rank's workers need.

        It counts checks rather than seconds, so that a job may be suspended for any time.
        """
        while not self._closed.wait(self.patience / _CHECKS):
            for worker in [slot.worker for slot in self._slots]:
                signs = worker.progress.value + worker.idle_turns.value
                worker.silent_checks = worker.silent_checks + 1 if signs == worker.last_signs else 0
                worker.last_signs = signs
                if worker.silent_checks == _CHECKS:
                    worker.results.put(_Cut(None))
                    worker.process.kill()


def _warn(message: str) -> None:
    log.warning(message)
    if not is_first_process():  # whose log alone is shown
        with suppress(OSError):
            print(f"warning: {message}", file=sys.stderr, flush=True)


def _give(slot: _Slot[Job, Result], job: Job) -> _Slot[Job, Result]:
    slot.unanswered.append(job)
    slot.worker.jobs.put((job,))
    return slot


def _await_answer(worker: _Worker[Job, Result]) -> Result | ClipmillError | ExceptionWrapper | _Cut:
    while True:
        raise_if_interrupted()
        before = worker.progress.value
        with suppress(Empty):
            return worker.results.get(timeout=_POLL_SECONDS)
        if worker.progress.value != before:
            note_progress()


class _Signs(NamedTuple):
    """Of a worker's life, in memory that it shares with the pool."""

    progress: Counter
    idle_turns: Counter
    seconds_a_turn: float


def _work(
    load: Callable[[Job], object], number: int, count: int, jobs: Connection, results: Connection, signs: _Signs
) -> None:
    for each in _TRAINERS_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    exit_with_parent()
    become_loader(number, count)
    pose_as_loader_worker(number, count)
    count_all_threads_in(signs.progress)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # or a user's code would draw alike in all workers
        seed(number)
    with suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            while not jobs.poll(signs.seconds_a_turn):
                signs.idle_turns.value += 1
            job = jobs.recv()
            try:
                results.send(load(job))
            except ClipmillError as error:
                results.send(error)
            except Exception:
                results.send(ExceptionWrapper(where=f"in loader worker {number}"))
            note_progress()
