"""Ending a job whose rank has died or hangs, with a message that names it.

Each rank posts a heartbeat to the job's store from a thread. Rank 0 reads them all and posts a verdict; the others
read only that, so the traffic grows with the number of ranks and not with its square. A single process
watches itself in the same way. The heartbeats also spread a request to stop, to ranks that are waiting for their data.
"""

import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from clipmill.cluster.rendezvous import name_ranks
from clipmill.distributed_env import RankInfo
from clipmill.errors import ClipmillError, first_line
from clipmill.interruption import ask_to_stop, stop_reason
from clipmill.liveness import Counter, counted_in
from clipmill.terminal import log, printable

_MISSED_HEARTBEATS = 5  # enough to tell who is gone, once a connection is known to have broken
_BROKEN_CONNECTION = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe|refused)", re.IGNORECASE | re.DOTALL)


class Heartbeat(NamedTuple):
    host: str
    number: int
    position: list[int]  # stages begun, then collectives issued: whoever is waited for has the least
    stage: str | None  # None between steps, where work may take any time
    lost_a_peer: bool = False
    failure: str | None = None
    progress: int = 0  # within the stage
    is_told_to_stop: bool = False


class Diagnosis:
    """Rank 0's reading of the heartbeats."""

    def __init__(self, timeout: float, interval: float) -> None:
        self._timeout = timeout
        self._interval = interval
        self._heard: dict[int, tuple[int, float]] = {}
        self._positions: list[tuple[list[int], str | None, int]] = []
        self._moved_at = self._warned_at = self._asked_at = 0.0

    def verdict(self, beats: list[Heartbeat], now: float) -> str | None:
        def named(ranks: list[int]) -> str:
            return name_ranks([f"{rank} (on {beats[rank].host})" for rank in ranks])

        if now - self._asked_at > self._timeout / 2:  # this process was suspended, perhaps with all the others
            self._heard, self._positions = {}, []
        self._asked_at = now
        for rank, beat in enumerate(beats):
            if rank not in self._heard or self._heard[rank][0] != beat.number:
                self._heard[rank] = beat.number, now
        if (positions := [(beat.position, beat.stage, beat.progress) for beat in beats]) != self._positions:
            self._positions, self._moved_at, self._warned_at = positions, now, now

        is_broken = any(beat.lost_a_peer for beat in beats)
        failed = [rank for rank, beat in enumerate(beats) if beat.failure]
        staying = [beat for beat in beats if not beat.failure]
        is_stuck = now - self._moved_at > self._timeout and all(beat.stage for beat in staying)
        # A failure alone is no verdict: often all ranks share it, and one of them is still saving.
        if failed and (is_broken or is_stuck):
            return f"The job ends because {named(failed)} failed: {beats[failed[0]].failure}"

        def silent_for(seconds: float) -> list[int]:
            return [rank for rank, (_, at) in self._heard.items() if now - at > seconds and not beats[rank].failure]

        if is_broken and (dead := silent_for(_MISSED_HEARTBEATS * self._interval)):
            return f"The job ends because {named(dead)} died. Check whether that node ran out of memory or failed."
        if silent := silent_for(_MISSED_HEARTBEATS * self._interval if is_stuck else self._timeout):
            return _silence(named(silent), self._timeout)

        least = min(beat.position for beat in beats)
        behind = [rank for rank, beat in enumerate(beats) if beat.position == least]
        if is_stuck:
            who = "every rank" if len(behind) == len(beats) else named(behind)
            who = "it" if len(beats) == 1 else who
            return (
                f"The job ends because {who} made no progress for {self._timeout:g} s while "
                f"{beats[behind[0]].stage}. If that can take so long, raise --rank-timeout."
            )
        if now - self._warned_at > self._timeout and len(behind) < len(beats):
            self._warned_at = now
            log.warning(
                f"Waiting for {named(behind)}, which has been busy between steps for {now - self._moved_at:.0f} s."
            )
        return None


class Watchdog:
    def __init__(self, store: dist.Store, place: RankInfo, device: torch.device, timeout: float) -> None:
        self._store = store
        self._place = place
        self._device = device
        self._timeout = timeout
        self._interval = min(timeout / (2 * _MISSED_HEARTBEATS), 0.5 + place.size / 256)
        self._groups: list[Any] = []  # torch's type hints lack the method that counts collectives
        self._stages = 0
        self._progress = Counter()
        self._is_polling = False
        self._heartbeat = Heartbeat(socket.gethostname(), 0, [], None)
        self._queued: torch.cuda.Event | None = None
        self._main_host = "an unknown host"
        self._main_heard_at = time.monotonic()
        self._verdict: str | None = None
        self._closed = threading.Event()
        # Two, because a call to the store never returns if its host is frozen.
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._exchange_heartbeats, self._enforce)
        ]

    def follow(self, *groups: dist.ProcessGroup | None) -> None:
        """Count these process groups' collectives as progress."""
        self._groups = list(groups)

    @contextmanager
    def timed(self, stage: str, *, polls: bool = False) -> Iterator[None]:
        outer, was_polling = self._heartbeat.stage, self._is_polling
        self._stages += 1
        self._is_polling = polls
        self._heartbeat = self._heartbeat._replace(stage=stage)
        try:
            with counted_in(self._progress):
                yield
            if self._device.type == "cuda":
                self._queued = torch.cuda.current_stream(self._device).record_event()
        finally:
            self._is_polling = was_polling
            self._heartbeat = self._heartbeat._replace(stage=outer)

    @contextmanager
    def watching(self) -> Iterator[None]:
        for thread in self._threads:
            thread.start()
        try:
            yield
        except Exception as error:
            if not (isinstance(error, dist.DistError) or _BROKEN_CONNECTION.search(str(error))):
                self._heartbeat = self._heartbeat._replace(failure=first_line(error))
                raise
            if verdict := self._await_verdict():
                raise ClipmillError(verdict) from None
            raise
        finally:
            self._closed.set()
            for thread in self._threads:
                thread.join(_MISSED_HEARTBEATS * self._interval)
            self._groups = []

    def _await_verdict(self) -> str | None:
        self._heartbeat = self._heartbeat._replace(lost_a_peer=True)
        patience = _MISSED_HEARTBEATS * self._interval
        deadline = time.monotonic() + 4 * patience
        while not self._verdict and time.monotonic() < deadline:
            is_store_gone = not self._threads[0].is_alive() and not self._verdict
            if self._place.rank and (is_store_gone or time.monotonic() - self._main_heard_at > 2 * patience):
                return f"The job ends because rank 0 (on {self._main_host}) died or failed. Its log may say why."
            time.sleep(self._interval / 4)
        self._let_others_read()
        return self._verdict

    def _exchange_heartbeats(self) -> None:
        diagnosis = Diagnosis(self._timeout, self._interval)
        keys = [f"beat/{rank}" for rank in range(self._place.size)]
        count, last_notice, is_stopping = 0, b"", False
        with suppress(dist.DistError):  # the store's host is gone, which shows as missing heartbeats
            while True:
                count += 1
                self._store.set(keys[self._place.rank], json.dumps(self._own_heartbeat(count)))
                if self._closed.is_set():
                    return
                if self._place.rank == 0:
                    if not self._verdict and self._store.check(keys):
                        beats = [Heartbeat(*json.loads(text)) for text in self._store.multi_get(keys)]
                        is_stopping = any(beat.is_told_to_stop for beat in beats)
                        self._verdict = diagnosis.verdict(beats, time.monotonic())
                    self._store.set("notice", json.dumps([count, self._heartbeat.host, self._verdict, is_stopping]))
                    self._main_heard_at = time.monotonic()
                elif self._store.check(["notice"]) and (notice := self._store.get("notice")) != last_notice:
                    _, self._main_host, self._verdict, is_stopping = json.loads(notice)
                    last_notice, self._main_heard_at = notice, time.monotonic()
                if is_stopping:
                    ask_to_stop("another rank was told to stop")
                if self._closed.wait(self._interval) and not self._heartbeat.failure:
                    return

    def _own_heartbeat(self, count: int) -> Heartbeat:
        collectives = 0
        with suppress(AttributeError, RuntimeError):  # private to torch; without it, stages alone tell who is behind
            collectives = sum(group._get_sequence_number_for_group() for group in self._groups)
        beat = self._heartbeat._replace(
            number=count,
            position=[self._stages, 0 if self._is_polling else collectives],
            progress=self._progress.value,
            is_told_to_stop=stop_reason() is not None,
        )
        # The host runs ahead, so a step that hangs on the GPU can find it between steps.
        with suppress(RuntimeError):  # a CUDA error is the main thread's to report
            if beat.stage is None and self._queued is not None and not self._queued.query():
                return beat._replace(stage="waiting for its GPU")
        return beat

    def _enforce(self) -> None:
        checked_at = time.monotonic()
        while not self._closed.wait(self._interval):
            now = time.monotonic()
            if now - checked_at > self._timeout / 2:  # this process was suspended, perhaps with all the others
                self._main_heard_at = now
            checked_at = now
            if self._heartbeat.lost_a_peer:  # the main thread is awake, and reports it
                continue
            if self._verdict:
                self._end_process(self._verdict)
            if now - self._main_heard_at > self._timeout:
                who = f"rank 0 (on {self._main_host})" if self._place.rank else "the launcher's store"
                self._end_process(_silence(who, self._timeout))

    def _end_process(self, verdict: str) -> None:
        """The main thread is stuck, or inside a collective, where no exception reaches it."""
        threading.Timer(_MISSED_HEARTBEATS * self._interval, os._exit, [1]).start()  # should the log be what hangs
        with suppress(OSError):
            if self._place.rank == 0:
                log.error(f"error: {verdict}")
            else:
                os.write(2, f"error: {printable(verdict)}\n".encode())
        self._let_others_read()
        os._exit(1)

    def _let_others_read(self) -> None:
        if self._place.rank == 0:  # the store may live in this process
            time.sleep(3 * self._interval)


def _silence(who: str, timeout: float) -> str:
    return (
        f"The job ends because {who} sent no heartbeat for {timeout:g} s: it died, is frozen or lost its network "
        "connection."
    )
