"""Ending a job whose rank has died or hangs, with a message that names it.

Each rank posts a pulse to the job's store from a thread. Rank 0 reads them all and posts a verdict; the others read
only that, so the traffic grows with the number of ranks and not with its square.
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
from clipmill.terminal import log, printable

_MISSED_PULSES = 5  # enough to tell who is gone, once a connection is known to have broken
_BROKEN_CONNECTION = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe|refused)", re.IGNORECASE | re.DOTALL)


class Pulse(NamedTuple):
    host: str
    number: int
    position: list[int]  # stages begun, then collectives issued: whoever is waited for has the least
    stage: str | None  # None between steps, where work may take any time
    lost_a_peer: bool = False
    failure: str | None = None


class Diagnosis:
    """Rank 0's reading of the pulses."""

    def __init__(self, timeout: float, interval: float) -> None:
        self._timeout = timeout
        self._interval = interval
        self._heard: dict[int, tuple[int, float]] = {}
        self._standing: list[Any] = []
        self._moved_at = self._warned_at = 0.0

    def verdict(self, pulses: list[Pulse], now: float) -> str | None:
        def named(ranks: list[int]) -> str:
            return name_ranks([f"{rank} (on {pulses[rank].host})" for rank in ranks])

        for rank, pulse in enumerate(pulses):
            if rank not in self._heard or self._heard[rank][0] != pulse.number:
                self._heard[rank] = pulse.number, now
        if (standing := [(pulse.position, pulse.stage) for pulse in pulses]) != self._standing:
            self._standing, self._moved_at, self._warned_at = standing, now, now

        is_broken = any(pulse.lost_a_peer for pulse in pulses)
        failed = [rank for rank, pulse in enumerate(pulses) if pulse.failure]
        staying = [pulse for pulse in pulses if not pulse.failure]
        is_stuck = now - self._moved_at > self._timeout and all(pulse.stage for pulse in staying)
        # A failure alone is no verdict: often all ranks share it, and one of them is still saving.
        if failed and (is_broken or is_stuck):
            return f"The job ends because {named(failed)} failed: {pulses[failed[0]].failure}"

        def silent_for(seconds: float) -> list[int]:
            return [rank for rank, (_, at) in self._heard.items() if now - at > seconds and not pulses[rank].failure]

        if is_broken and (dead := silent_for(_MISSED_PULSES * self._interval)):
            return f"The job ends because {named(dead)} died. Look there for a lack of memory or a failed node."
        if silent := silent_for(_MISSED_PULSES * self._interval if is_stuck else self._timeout):
            return _silence(named(silent), self._timeout)

        least = min(pulse.position for pulse in pulses)
        behind = [rank for rank, pulse in enumerate(pulses) if pulse.position == least]
        if is_stuck:
            who = "every rank" if len(behind) == len(pulses) else named(behind)
            return (
                f"The job ends because {who} made no progress for {self._timeout:g} s while "
                f"{pulses[behind[0]].stage}. If that can take so long, raise --rank-timeout."
            )
        if now - self._warned_at > self._timeout and len(behind) < len(pulses):
            self._warned_at = now
            log.warning(f"Waiting for {named(behind)}, busy between steps for {now - self._moved_at:.0f} s.")
        return None


class Watchdog:
    def __init__(self, store: dist.Store, place: RankInfo, device: torch.device, timeout: float) -> None:
        self._store = store
        self._place = place
        self._device = device
        self._timeout = timeout
        self._interval = min(timeout / (2 * _MISSED_PULSES), 0.5 + place.size / 256)
        self._groups: list[Any] = []
        self._stages = 0
        self._pulse = Pulse(socket.gethostname(), 0, [], None)
        self._queued: Any = None
        self._main_host = "an unknown host"
        self._main_heard_at = time.monotonic()
        self._verdict: str | None = None
        self._closed = threading.Event()
        # Two, because a call to the store never returns if its host is frozen.
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._converse, self._enforce)]

    def follow(self, *groups: Any) -> None:
        """Count these process groups' collectives as progress."""
        self._groups = list(groups)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        self._stages += 1
        self._pulse = self._pulse._replace(stage=stage)
        try:
            yield
            if self._device.type == "cuda":
                self._queued = torch.cuda.current_stream(self._device).record_event()
        finally:
            self._pulse = self._pulse._replace(stage=None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        for thread in self._threads:
            thread.start()
        try:
            yield
        except Exception as error:
            if not (isinstance(error, dist.DistError) or _BROKEN_CONNECTION.search(str(error))):
                self._pulse = self._pulse._replace(failure=first_line(error))
                raise
            if verdict := self._await_verdict():
                raise ClipmillError(verdict) from None
            raise
        finally:
            self._closed.set()
            for thread in self._threads:
                thread.join(_MISSED_PULSES * self._interval)
            self._groups = []

    def _await_verdict(self) -> str | None:
        self._pulse = self._pulse._replace(lost_a_peer=True)
        patience = _MISSED_PULSES * self._interval
        deadline = time.monotonic() + 4 * patience
        while not self._verdict and time.monotonic() < deadline:
            is_store_gone = not self._threads[0].is_alive() and not self._verdict
            if self._place.rank and (is_store_gone or time.monotonic() - self._main_heard_at > 2 * patience):
                return f"The job ends because rank 0 (on {self._main_host}) died or failed. Its log may say why."
            time.sleep(self._interval / 4)
        self._let_others_read()
        return self._verdict

    def _converse(self) -> None:
        diagnosis = Diagnosis(self._timeout, self._interval)
        keys = [f"pulse/{rank}" for rank in range(self._place.size)]
        count, last_notice = 0, b""
        with suppress(dist.DistError):  # the store went with its host, whose silence then speaks
            while True:
                self._store.set(keys[self._place.rank], json.dumps(self._own_pulse(count := count + 1)))
                if self._closed.is_set():
                    return
                if self._place.rank == 0:
                    if not self._verdict and self._store.check(keys):
                        pulses = [Pulse(*json.loads(text)) for text in self._store.multi_get(keys)]
                        self._verdict = diagnosis.verdict(pulses, time.monotonic())
                    self._store.set("notice", json.dumps([count, self._pulse.host, self._verdict]))
                    self._main_heard_at = time.monotonic()
                elif self._store.check(["notice"]) and (notice := self._store.get("notice")) != last_notice:
                    _, self._main_host, self._verdict = json.loads(last_notice := notice)
                    self._main_heard_at = time.monotonic()
                if self._closed.wait(self._interval) and not self._pulse.failure:
                    return

    def _own_pulse(self, count: int) -> Pulse:
        collectives = 0
        with suppress(AttributeError, RuntimeError):  # private to torch; without it, stages alone tell who is behind
            collectives = sum(group._get_sequence_number_for_group() for group in self._groups)
        pulse = self._pulse._replace(number=count, position=[self._stages, collectives])
        # The host runs ahead, so a step that hangs on the GPU can find it between steps.
        with suppress(RuntimeError):  # a CUDA error is the main thread's to report
            if pulse.stage is None and self._queued is not None and not self._queued.query():
                return pulse._replace(stage="waiting for its GPU")
        return pulse

    def _enforce(self) -> None:
        checked_at = time.monotonic()
        while not self._closed.wait(self._interval):
            now = time.monotonic()
            if now - checked_at > self._timeout / 2:  # this process was suspended, perhaps with all the others
                self._main_heard_at = now
            checked_at = now
            if self._pulse.lost_a_peer:  # the main thread is awake, and reports it
                continue
            if self._verdict:
                self._end_process(self._verdict)
            if now - self._main_heard_at > self._timeout:
                who = f"rank 0 (on {self._main_host})" if self._place.rank else "the launcher's store"
                self._end_process(_silence(who, self._timeout))

    def _end_process(self, verdict: str) -> None:
        """The main thread is stuck, or inside a collective, where no exception reaches it."""
        threading.Timer(_MISSED_PULSES * self._interval, os._exit, [1]).start()  # should the log be what hangs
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
    return f"The job ends because {who} gave no sign of life for {timeout:g} s: it died, is frozen or is cut off."
