"""Mapping a function over jobs in worker processes, in order, with results on the device."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from clipmill.contracts import Batch, Damage, Json
from clipmill.errors import ClipmillError
from clipmill.options.base import RawOptions
from clipmill.parallel import become_loader, exit_with_parent
from clipmill.torch_private import loader_workers, shut_down_loader

Job = TypeVar("Job")
# These reach the whole process group. The trainer alone answers them, and needs its workers until it has saved.
_TRAINERS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}
_MAX_PIPED_BYTES = 1 << 20


@dataclass
class Loaded:
    batch: Batch
    damaged: list[Damage]
    notes: Sequence[Json] = ()  # which stay on the host

    def pin_memory(self) -> "Loaded":
        return Loaded({name: tensor.pin_memory() for name, tensor in self.batch.items()}, self.damaged, self.notes)

    def __reduce__(self) -> tuple[object, ...]:
        # A shared tensor costs a socket handshake and an open file; small ones are cheaper to copy.
        parts = {name: t.numpy() if t.nbytes <= _MAX_PIPED_BYTES else t for name, t in self.batch.items()}
        return _rebuild, (parts, self.damaged, self.notes)


@contextmanager
def load_in_order(
    load: Callable[[Job], Loaded], jobs: Iterable[Job], workers: int, device: torch.device, ahead: int = 1
) -> Iterator[Iterator[Loaded]]:
    """Yield an iterator of `load(job)` that keeps at least `ahead` results coming."""
    in_workers: RawOptions = {
        "prefetch_factor": -(-ahead // max(1, workers)) + 1,
        "worker_init_fn": partial(_detach_worker, count=workers),
        "multiprocessing_context": "fork" if sys.platform == "linux" else "spawn",
    }
    with warnings.catch_warnings(), _signals_held():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Jobs(load),
            batch_size=None,
            sampler=jobs,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or starting would draw from the global one
            **(in_workers if workers else {}),
        )
        results = iter(loader)
    try:
        yield _on_device(_checked(results), device)
    finally:
        if workers:
            _stop_workers(results)


class _Jobs(Dataset[Loaded | ClipmillError], Generic[Job]):
    def __init__(self, load: Callable[[Job], Loaded]) -> None:
        self._load = load

    def __getitem__(self, job: Job) -> Loaded | ClipmillError:
        try:
            return self._load(job)
        except ClipmillError as error:
            return error  # raised here, it would come back wrapped in a traceback


def _checked(results: Iterator[Loaded | ClipmillError]) -> Iterator[Loaded]:
    try:
        for loaded in results:
            if isinstance(loaded, ClipmillError):
                raise loaded
            yield loaded
    except (RuntimeError, OSError, EOFError):
        for number, worker in enumerate(loader_workers(results)):
            worker.join(0.1)  # its pipes close a moment before it is gone
            if worker.exitcode is not None and worker.exitcode < 0:
                raise ClipmillError(
                    f"Data loader worker {number} (process {worker.pid}) was killed by "
                    f"{signal.Signals(-worker.exitcode).name}. If memory or /dev/shm ran out, lower --workers."
                ) from None
        raise


def _on_device(results: Iterator[Loaded], device: torch.device) -> Iterator[Loaded]:
    copies = torch.cuda.Stream(device) if device.type == "cuda" else None
    for loaded in results:
        if copies is not None:
            # The host runs ahead of the GPU, so a copy on its own stream overlaps the step before.
            compute = torch.cuda.current_stream(device)
            with torch.cuda.stream(copies):
                loaded.batch = {name: tensor.to(device, non_blocking=True) for name, tensor in loaded.batch.items()}
            compute.wait_stream(copies)
            for tensor in loaded.batch.values():
                tensor.record_stream(compute)
        yield loaded


def _rebuild(parts: dict[str, object], damaged: list[Damage], notes: Sequence[Json]) -> Loaded:
    return Loaded({name: torch.as_tensor(part) for name, part in parts.items()}, damaged, notes)


def _unchanged(loaded: Job) -> Job:
    return loaded


@contextmanager
def _signals_held() -> Iterator[None]:
    """Workers inherit the mask, which protects them until `_detach_worker` has run."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINERS_SIGNALS)
    on_child_exit = signal.getsignal(signal.SIGCHLD)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # Torch's handler would raise in the middle of an update. Its polling finds a dead worker between two.
        if signal.getsignal(signal.SIGCHLD) is not on_child_exit:
            signal.signal(signal.SIGCHLD, on_child_exit)


def _detach_worker(worker: int, count: int) -> None:
    become_loader(worker, count)
    for number in _TRAINERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    exit_with_parent()


def _stop_workers(results: Iterator[object]) -> None:
    shut_down_loader(results)
    for worker in loader_workers(results):
        worker.kill()  # torch's last resort is SIGTERM, which they ignore
        worker.join()
