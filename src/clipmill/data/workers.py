"""Mapping a function over jobs in worker processes, in order, with results on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from clipmill.contracts import Batch, Damage, Json
from clipmill.data.worker_pool import WorkerPool
from clipmill.distributed import DEFAULT_TIMEOUT
from clipmill.interruption import interruptible
from clipmill.liveness import note_progress

Job = TypeVar("Job")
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
    load: Callable[[Job], Loaded],
    jobs: Iterable[Job],
    workers: int,
    device: torch.device,
    ahead: int = 1,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    is_repeatable: bool = True,
) -> Iterator[Iterator[Loaded]]:
    """Yield an iterator of `load(job)` that keeps at least `ahead` results coming.

    A worker that dies or hangs is replaced well within the ranks' `timeout`, unless a job that is done again would
    give another result. The iterator raises `Interrupted` soon after the job is told to stop.
    """
    pin = partial(_pinned, device)
    if not workers:
        yield _on_device((pin(interruptible(partial(load, job))) for job in jobs), device)
        return
    patience = timeout / 4 if is_repeatable else timeout * 3 / 4
    with closing(WorkerPool(load, workers, patience, pin, is_repeatable=is_repeatable)) as pool:
        yield _on_device(pool.start(jobs, ahead=-(-ahead // workers) + 1), device)


def _pinned(device: torch.device, loaded: Loaded) -> Loaded:
    if device.type != "cuda":
        return loaded
    with torch.cuda.device(device):  # a new thread would make a context on GPU 0
        return loaded.pin_memory()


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
        note_progress()
        yield loaded


def _rebuild(parts: dict[str, object], damaged: list[Damage], notes: Sequence[Json]) -> Loaded:
    return Loaded({name: torch.as_tensor(part) for name, part in parts.items()}, damaged, notes)
