"""Running a check on all ranks, so that neither an error nor a hang on one of them stops the report."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import get_args

import torch

from clipmill.cluster.rendezvous import name_ranks
from clipmill.distributed import World, new_host_group
from clipmill.errors import ClipmillError, first_line
from clipmill.run.doctor.results import Check, CheckStatus, Finding
from clipmill.terminal import log, muted

THREAD_NAME = "clipmill-doctor"
_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_TO_WAIT_AFTER_A_FAILURE = 2


class Examiner:
    """A check runs in a thread, which is left behind if it hangs. The ranks agree on that in their main threads."""

    def __init__(self, world: World) -> None:
        self._world = world
        # For the checks themselves, whose unfinished collectives must not be mistaken for those of the report.
        self.world = replace(world, host_group=new_host_group()) if world.is_distributed else world
        self.hosts = world.gather(socket.gethostname())
        self.has_hung = False
        self._latest = ""

    @property
    def is_first_on_node(self) -> bool:
        return self.hosts.index(self.hosts[self.world.rank]) == self.world.rank

    @property
    def ranks_on_node(self) -> int:
        return self.hosts.count(self.hosts[self.world.rank])

    def run(
        self, name: str, check: Callable[[], Finding | None], cure: str, seconds: float, *, is_collective: bool = False
    ) -> Check:
        """Every rank calls this. A rank that has no part in the check returns None from it."""
        if name != self._latest:
            log.info(f"checking: {name}")
        self._latest = name
        outcome: list[Finding | None] = []
        thread = threading.Thread(target=lambda: outcome.append(self._attempt(check)), name=THREAD_NAME, daemon=True)
        deadline, failures = time.monotonic() + seconds, 0
        with muted(log):  # the trial run's notes are not the user's run's
            thread.start()
            while True:
                thread.join(_SECONDS_BETWEEN_POLLS)
                done = list(outcome)
                has_failed = any(each and each.status == "failed" for each in done)
                finished, failures, late = self._world.sum_on_host([len(done), has_failed, time.monotonic() > deadline])
                if finished == self._world.size or late:
                    break
                if failures and is_collective:  # the others wait for a rank that will never come
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_WAIT_AFTER_A_FAILURE)
        self.has_hung |= finished < self._world.size
        if not done and not (failures and is_collective):
            longer = "If it is only slow, raise --rank-timeout."
            done = [Finding("failed", f"no answer within {seconds:g} s", f"{cure} {longer}")]
        return self.combine(name, self._world.gather(done[0] if done else None), cure)

    def wait_for_all(self) -> None:
        self._world.gather(None)

    def combine(self, name: str, findings: Sequence[Finding | None], cure: str) -> Check:
        """From each rank's finding. The worst status counts."""
        given = {rank: finding for rank, finding in enumerate(findings) if finding}
        status = next(each for each in get_args(CheckStatus) if any(own.status == each for own in given.values()))
        worst = {rank: finding for rank, finding in given.items() if finding.status == status}
        keys = dict.fromkeys(key for finding in given.values() for key in finding.figures)
        figures = {key: min(each.figures[key] for each in given.values() if key in each.figures) for key in keys}
        shown = min(worst.values(), key=lambda finding: list(finding.figures.values()))
        if status in ("ok", "skipped"):
            return Check(name, status, shown.text, figures=figures)
        ranks = name_ranks([f"{rank} (on {self.hosts[rank]})" for rank in worst])
        return Check(
            name, status, f"{ranks}: {shown.text}" if len(findings) > 1 else shown.text, shown.cure or cure, figures
        )

    def _attempt(self, check: Callable[[], Finding | None]) -> Finding | None:
        try:
            if self.world.device.type == "cuda":
                torch.cuda.set_device(self.world.device)  # each thread has its own
            return check()
        except ClipmillError as error:
            return Finding("failed", str(error))
        except Exception as error:  # whatever training would have died of
            return Finding("failed", f"{type(error).__name__}: {first_line(error)}")
