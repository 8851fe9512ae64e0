"""The faults. Each says whether it really struck, going by the run's log, its exit codes or the proxy."""

import random
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from tools.soaking.launch import SECONDS_A_STEP, Launch, signal_all
from tools.soaking.outages import KINDS, Proxy

_SECONDS_FOR_A_REQUEST = 2  # to come during an outage


@dataclass
class Striker:
    """Of one launch."""

    launch: Launch
    draws: random.Random
    proxy: Proxy | None
    ending: Literal["killed", "told to stop"] | None = None
    lost_workers: int = 0

    def await_a_moment(self) -> bool:
        """Anywhere in one of the next few steps. False if the launch has ended."""
        steps = self.launch.steps_begun() + self.draws.randint(1, 3)
        has_come = self.launch.run_until(lambda: self.launch.steps_begun() >= steps)
        return has_come and self.launch.run_for(self.draws.uniform(0, 3 * SECONDS_A_STEP))

    def kill_ranks(self, *, only_one: bool) -> bool:
        victims = [self.draws.choice(self.launch.ranks)] if only_one else self.launch.ranks
        for rank in victims:
            rank.kill()
        self.ending = "killed"
        self.launch.run_to_the_end()
        return any(rank.exitcode == -signal.SIGKILL for rank in victims)

    def terminate(self) -> bool:
        """One rank or all, with their workers, as a launcher does."""
        launch, ranks = self.launch, range(len(self.launch.ranks))
        for rank in self.draws.choice([ranks, [self.draws.choice(ranks)]]):
            if launch.ranks[rank].is_alive():
                signal_all([*launch.workers(rank), launch.ranks[rank].pid], signal.SIGTERM)
        self.ending = "told to stop"
        launch.run_to_the_end()
        return "Stopped (" in launch.logs()

    def strike_a_worker(self, number: signal.Signals) -> bool:
        launch = self.launch
        rank = self.draws.randrange(len(launch.ranks))
        if not (workers := launch.workers(rank)):
            return False
        victim = self.draws.choice(workers)
        signal_all([victim], number)
        self.lost_workers += 1
        launch.run_until(lambda: victim not in launch.workers(rank))
        launch.run_until(partial(self._is_named, victim), at_most=0.2)  # unless it had no work left
        return self._is_named(victim)

    def outage(self, kind: str) -> bool:
        return self._during_an_outage(kind, lambda: self.launch.run_for(self.draws.uniform(0.05, 0.6)) or True)

    def terminate_during_an_outage(self) -> bool:
        """The bucket stays down until the launch has ended."""

        def terminate_later() -> bool:
            return self.launch.run_for(self.draws.uniform(0, 0.6)) and self.terminate()

        return self._during_an_outage(self.draws.choice(KINDS), terminate_later)

    def _during_an_outage(self, kind: str, action: Callable[[], bool]) -> bool:
        proxy = self.proxy
        assert proxy
        before = proxy.failures
        with proxy.down(kind):
            return self.launch.run_until(lambda: proxy.failures > before, _SECONDS_FOR_A_REQUEST) and action()

    def _is_named(self, worker: int) -> bool:
        logs = self.launch.logs()
        return f"(process {worker})" in logs or f"(process {worker} of" in logs


class Fault(NamedTuple):
    name: str
    weight: float
    strike: Callable[[Striker], bool]
    needs: frozenset[str] = frozenset()


AT_START_UP = Fault("SIGKILL at start-up", 0, partial(Striker.kill_ranks, only_one=False))
# Those that end a launch are drawn less often, because a new launch is most of the cost.
KILLS = [
    Fault("SIGKILL of all ranks", 2, partial(Striker.kill_ranks, only_one=False)),
    Fault("SIGKILL of one rank of several", 3, partial(Striker.kill_ranks, only_one=True), frozenset({"ranks"})),
]
FAULTS = [
    *KILLS,
    Fault("SIGTERM", 2, Striker.terminate),
    Fault("SIGTERM during an outage", 3, Striker.terminate_during_an_outage, frozenset({"proxy", "run on disk"})),
    Fault("SIGKILL of a worker", 16, partial(Striker.strike_a_worker, number=signal.SIGKILL), frozenset({"workers"})),
    Fault("SIGSTOP of a worker", 2, partial(Striker.strike_a_worker, number=signal.SIGSTOP), frozenset({"workers"})),
    *(Fault(f"outage: {kind}", 5, partial(Striker.outage, kind=kind), frozenset({"proxy"})) for kind in KINDS),
]
