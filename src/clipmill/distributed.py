"""The ranks of a job, and every collective that they use. One process is a world of size one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from clipmill.cluster.network import describe_connecting, explaining_gloo_errors, find_interface, using_interface
from clipmill.cluster.rendezvous import meet
from clipmill.cluster.watchdog import Watchdog
from clipmill.distributed_env import RankInfo, rank_from_env
from clipmill.errors import ClipmillError, InputError

T = TypeVar("T")
# Every process group's own timeout. It cannot tell a slow save from a hang, so that is left to the watchdog.
LONGEST_WAIT = timedelta(days=1)
DEFAULT_TIMEOUT = 1200.0  # for commands without --rank-timeout
_BRANCHES = 4  # of each rank in the tree of `merge_on_host`, which is 5 hops deep for 1,024 ranks


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    # Host values travel over gloo, so that agreeing on them never waits for a GPU.
    host_group: dist.ProcessGroup | None = None
    watchdog: Watchdog | None = None
    timeout: float = DEFAULT_TIMEOUT

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        return self.host_group is not None

    def timed(self, stage: str, *, polls: bool = False) -> AbstractContextManager[None]:
        """Mark work that all ranks do, and that hangs if it shows no progress for `--rank-timeout`.

        `stage` follows "while". Collectives count as progress, unless the work `polls` with them.
        """
        return self.watchdog.timed(stage, polls=polls) if self.watchdog else nullcontext()

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up a device tensor over ranks, in place."""
        if self.is_distributed:
            dist.all_reduce(tensor)
        return tensor

    def copy_from_main(self, tensor: Tensor) -> None:
        if self.is_distributed:
            dist.broadcast(tensor, src=0)

    def gather_rows(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Concatenate all ranks' rows, of which rank r has `counts[r]`."""
        if not self.is_distributed:
            return rows
        parts = rows.new_empty(self.size, max(counts), *rows.shape[1:]).unbind()
        dist.all_gather(list(parts), _padded(rows, max(counts)))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def sum_own_rows(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """The adjoint of `gather_rows`: add up over ranks, and keep this rank's rows."""
        if not self.is_distributed:
            return rows
        own = rows.new_empty(max(counts), *rows.shape[1:])
        dist.reduce_scatter(own, [_padded(part, max(counts)) for part in rows.split(list(counts))])
        return own[: counts[self.rank]]

    def sum_on_host(self, numbers: list[int]) -> list[int]:
        if not self.is_distributed:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(tensor, group=self.host_group)
        return tensor.tolist()

    def merge_on_host(self, value: T, merge: Callable[[Sequence[T]], T]) -> T:
        """`merge` of every rank's value, on every rank. It goes up and down a tree, where gloo's sum takes a ring.

        A broken connection travels in place of a value, so that no rank is left waiting.
        """
        parent = (self.rank - 1) // _BRANCHES
        children = range(self.size)[_BRANCHES * self.rank + 1 :][:_BRANCHES]
        parts = [value, *map(self._receive, children)]
        broken = [part for part in parts if isinstance(part, RuntimeError)]
        merged = broken[0] if broken else merge(parts)
        if not self.is_main:
            self._send(merged, parent)
            merged = self._receive(parent)
        for child in children:
            self._send(merged, child)
        if isinstance(merged, RuntimeError):
            raise merged
        return merged

    def _send(self, value: object, rank: int) -> None:
        with suppress(RuntimeError):  # a rank that is gone shows when it is next due to send
            dist.send_object_list([value], rank, self.host_group)

    def _receive(self, rank: int) -> Any:
        received: list[object] = [None]
        try:
            dist.recv_object_list(received, rank, self.host_group)
        except RuntimeError as error:
            return error
        return received[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if not self.is_distributed:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def on_all(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank; all get all results, or raise the first `ClipmillError`."""
        outcome: T | ClipmillError
        try:
            outcome = action()
        except ClipmillError as error:
            outcome = error
        outcomes = self.gather(outcome)
        if errors := [each for each in outcomes if isinstance(each, ClipmillError)]:
            errors[0].is_on_all_ranks = True
            raise errors[0]
        return cast(list[T], outcomes)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on the main rank; all ranks get its result, or raise its `ClipmillError`."""
        if not self.is_distributed:
            return action()
        result: T | None = None
        failure = None
        if self.is_main:
            try:
                result = action()
            except ClipmillError as error:
                failure = error
        outcome = [(result, failure)]
        dist.broadcast_object_list(outcome, src=0, group=self.host_group)
        [(result, failure)] = outcome
        if failure is not None:
            failure.is_on_all_ranks = True
            raise failure
        return cast(T, result)

    def all_raised(self, error: ClipmillError) -> bool:
        return self.size == 1 or error.is_on_all_ranks


@contextmanager
def join_world(
    device_name: str = "auto", backend: str | None = None, own_gpu_only: bool = False, timeout: float = DEFAULT_TIMEOUT
) -> Iterator[World]:
    """Join the caller's process group, or the job that torchrun or srun started, or run alone.

    `timeout` limits the wait for a rank that has not come, is silent, or is stuck in a `World.timed` stage.
    """
    place = rank_from_env()
    device = choose_device(device_name, place.local_rank if place and not own_gpu_only else 0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif backend == "nccl":
        raise InputError("--dist-backend nccl needs CUDA. Leave the flag out to use gloo on the CPU.")
    if place is None and not dist.is_initialized():
        alone = Watchdog(dist.HashStore(), RankInfo(0, 1, 0), device, timeout)
        with alone.watching():
            yield World(device, watchdog=alone, timeout=timeout)
        return
    watchdog = None
    with ExitStack() as watch:
        if place and not dist.is_initialized():  # a caller's group is the caller's to watch
            meeting = meet(place, timeout)
            watchdog = Watchdog(meeting.for_watchdog, place, device, timeout)
            watch.enter_context(watchdog.watching())
            watch.enter_context(using_interface(meeting.interface))
            backend = backend or ("nccl" if device.type == "cuda" else "gloo")
            with watchdog.timed(describe_connecting()), explaining_gloo_errors():
                dist.init_process_group(
                    backend, store=meeting.for_groups, rank=place.rank, world_size=place.size, timeout=LONGEST_WAIT
                )
        else:
            master = os.environ.get("MASTER_ADDR", "")
            watch.enter_context(using_interface(find_interface(master, _gather_in_callers_group)))
        with watchdog.timed(describe_connecting()) if watchdog else nullcontext(), explaining_gloo_errors():
            host_group = new_host_group()
        if watchdog:
            watchdog.follow(dist.group.WORLD, host_group)
        yield World(device, dist.get_rank(), dist.get_world_size(), host_group, watchdog, timeout)
        # Not after an error: the other ranks may never come, and the launcher must see this one fail.
        dist.barrier(host_group)
    dist.barrier(host_group)  # rank 0 may take the store with it, so every watchdog stops first
    dist.destroy_process_group(None if watchdog else host_group)


def new_host_group() -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=LONGEST_WAIT))


def split_evenly(rows: range, parts: int) -> list[range]:
    """Neighbouring ranges whose lengths differ by at most one, the longer ones first."""
    length, extra = divmod(len(rows), parts)
    starts = [rows.start + part * length + min(part, extra) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]


def _gather_in_callers_group(text: str) -> list[str]:
    texts = [text] * dist.get_world_size()
    dist.all_gather_object(texts, text)
    return texts


def _padded(rows: Tensor, count: int) -> Tensor:
    if len(rows) == count:
        return rows.contiguous()
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])


def choose_device(name: str, local_rank: int) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
        raise InputError(f"--device {name} is not supported. Give auto, cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    index = int(number) if number else local_rank
    if index >= torch.cuda.device_count():
        raise InputError(
            f"This process needs GPU {index}, but sees {torch.cuda.device_count()} GPU(s). Start one process for "
            "each GPU, pass --no-set-device-rank if each sees only its own, or pass --device cpu."
        )
    return torch.device("cuda", index)
