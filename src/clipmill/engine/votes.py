"""What the ranks agree on at each step. It travels in a thread while the step computes."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch.distributed as dist

from clipmill.contracts import Damage
from clipmill.distributed import World, new_host_group
from clipmill.errors import ClipmillError

# After an error. A thread that wakes inside torch while Python shuts down aborts the process.
_PATIENCE_SECONDS = 3


class Ballot(NamedTuple):
    """One rank's, or those of several ranks together."""

    votes: list[int]  # one for each hook
    damaged: dict[int, list[Damage]]  # in this step, by rank
    read_error: ClipmillError | None  # the next step cannot be taken

    def damaged_in_order(self) -> list[Damage]:
        return [damage for rank in sorted(self.damaged) for damage in self.damaged[rank]]


class BallotBox:
    """Holds one vote at a time. Every rank calls `cast`, and later `result`."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._result: Future[Ballot] = Future()
        self._thread: threading.Thread | None = None

    def cast(self, votes: list[int], damaged: list[Damage], read_error: ClipmillError | None) -> None:
        ballot = Ballot(votes, {self._world.rank: damaged} if damaged else {}, read_error)
        self._result = Future()
        if self._world.size == 1:
            self._result.set_result(ballot)
            return
        # A daemon, unlike an executor's threads, so that a rank that fails can exit while others are absent.
        self._thread = threading.Thread(target=self._count, args=[ballot], name="clipmill-votes", daemon=True)
        self._thread.start()

    def result(self) -> Ballot:
        return self._result.result()

    def close(self) -> None:
        if self._thread:
            self._thread.join(_PATIENCE_SECONDS)

    def _count(self, ballot: Ballot) -> None:
        try:
            self._result.set_result(self._world.merge_on_host(ballot, _merge))
        except Exception as error:
            self._result.set_exception(error)


@contextmanager
def open_ballot_box(world: World) -> Iterator[BallotBox]:
    """Votes have a process group of their own, so that they cannot cross the collectives of the step."""
    group = new_host_group() if world.size > 1 else None
    box = BallotBox(replace(world, host_group=group))
    try:
        yield box
    finally:
        box.close()
    if group is not None:
        dist.destroy_process_group(group)


def _merge(ballots: Sequence[Ballot]) -> Ballot:
    return Ballot(
        [sum(votes) for votes in zip(*(ballot.votes for ballot in ballots), strict=True)],
        {rank: damaged for ballot in ballots for rank, damaged in ballot.damaged.items()},
        next((ballot.read_error for ballot in ballots if ballot.read_error), None),
    )
