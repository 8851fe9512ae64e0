"""How the ranks of a job find each other, and what they say when one never comes."""

import functools
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from clipmill.cluster.network import find_interface
from clipmill.distributed_env import RankInfo
from clipmill.errors import ClipmillError, InputError, first_line

_PORTS = range(15000, 30000)  # below those that Linux hands out to clients
_ADVICE = (
    "Check that every node started the same command with the same number of ranks, and that it can reach that "
    "port. Under srun, MASTER_ADDR sets another address. If they are only slow to start, raise --rank-timeout."
)


@dataclass(frozen=True)
class Meeting:
    """Two connections to the job's store, because a blocking call on one holds up all others."""

    for_groups: dist.Store
    for_watchdog: dist.Store
    interface: str | None  # the network interface that routes to the other nodes


def master_address() -> tuple[str, int]:
    """The launcher's address and port, or else ones that every task of a SLURM step derives alike."""
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        host, port = host or _first_host(nodes), port or str(_PORTS[(job * 101 + step) % len(_PORTS)])
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(
            "RANK and WORLD_SIZE are set, but MASTER_ADDR and MASTER_PORT do not give rank 0's address. "
            "Set those too, start with torchrun or srun, or unset RANK to run alone."
        )
    return host, int(port)


def meet(place: RankInfo, timeout: float) -> Meeting:
    """The rendezvous: return once every rank has joined."""
    if not 0 <= place.rank < place.size:
        raise InputError("RANK must be a number from 0 to WORLD_SIZE - 1. Correct them, or unset both to run alone.")
    host, port = master_address()
    deadline = time.monotonic() + timeout
    if place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        _serve(host, port)
    try:
        _await_server(host, port, deadline)
        stores = [dist.TCPStore(host, port, timeout=timedelta(seconds=max(timeout, 60))) for _ in range(2)]
        attempt = _await_ranks(stores[0], place, deadline)
        for_groups, for_watchdog = (dist.PrefixStore(attempt, store) for store in stores)
        interface = find_interface(host, functools.partial(_exchange_addresses, for_groups, place))
    except TimeoutError as absent:
        raise ClipmillError(
            f"Rank {place.rank} of {place.size} waited {timeout:g} s at {host}:{port}, and {absent}. {_ADVICE}"
        ) from None
    except dist.DistError:
        raise ClipmillError(
            f"Rank 0 left {host}:{port} before all {place.size} ranks had connected. {_ADVICE}"
        ) from None
    return Meeting(for_groups, for_watchdog, interface)


def name_ranks(names: list[str], most: int = 8) -> str:
    noun = "ranks" if len(names) > 1 else "rank"
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return f"{noun} {', '.join(names[:most])}{more}"


def _first_host(nodes: str) -> str:
    """Of a SLURM host list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


@functools.cache  # it outlives one rendezvous, since a faster rank may already be waiting for the next
def _serve(host: str, port: int) -> dist.Store:
    try:
        return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=True)
    except dist.DistError as error:
        raise ClipmillError(
            f"Rank 0 cannot listen at {host}:{port} ({first_line(error)}). Set MASTER_PORT to a free port."
        ) from None


def _await_server(host: str, port: int, deadline: float) -> None:
    """The store's own retries overrun their time limit, and fill the log with C++ stacks."""
    reason = ""
    for _ in _polls(deadline):
        try:
            socket.create_connection((host, port), timeout=min(10, max(1, deadline - time.monotonic()))).close()
            return
        except OSError as error:
            reason = error.strerror or str(error)
    raise TimeoutError(f"rank 0 never connected ({reason})")


def _await_ranks(store: dist.Store, place: RankInfo, deadline: float) -> str:
    """Returns a prefix for this attempt's keys.

    torchrun keeps its store through restarts, and its nodes count restarts differently. So rank 0 numbers the
    attempts, and a rank that finds itself already entered in one waits for the next.
    """
    if place.rank == 0:
        store.add("clipmill/attempts", 1)
    attempt, is_entered = "", False
    for _ in _polls(deadline):
        if (newest := f"clipmill/{store.add('clipmill/attempts', 0)}") != attempt:
            attempt = newest
            if is_entered := store.add(f"{attempt}/entered/{place.rank}", 1) == 1:
                store.append(f"{attempt}/present", f"{place.rank} ")  # type: ignore[attr-defined]
        if place.rank == 0 and len(store.get(f"{attempt}/present").split()) >= place.size:
            store.set(f"{attempt}/complete", "")
        if is_entered and store.check([f"{attempt}/complete"]):
            return attempt
    absent = [0]
    with suppress(dist.DistError):
        if is_entered:
            present = set(map(int, store.get(f"{attempt}/present").split()))
            absent = [rank for rank in range(place.size) if rank not in present] or absent
    raise TimeoutError(f"{name_ranks(list(map(str, absent)))} never connected")


def _exchange_addresses(store: dist.Store, place: RankInfo, own: str) -> list[str]:
    """Only the ranks that have no address yet read the others', so that the traffic stays small."""
    store.set(f"address/{place.rank}", own)
    return [] if own else [text.decode() for text in store.multi_get([f"address/{r}" for r in range(place.size)])]


def _polls(deadline: float) -> Iterator[None]:
    """Quick at first, and then gentle enough for a thousand ranks."""
    pause = 0.005
    yield
    while time.monotonic() < deadline:
        time.sleep(pause := min(1.0, pause * 1.2))
        yield
