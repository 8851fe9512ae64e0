"""Why a run is as fast as it is: the shares of its time, and a word when the loader holds it back."""

from collections.abc import Callable, Mapping

from clipmill.distributed import World
from clipmill.engine.stopwatch import Stopwatch
from clipmill.parallel import usable_cores
from clipmill.terminal import log

loader_log = log.getChild("loader")

_STARVED_SHARE = 0.25
_STARVED_SECONDS = 30.0
_MICROSECONDS = 1_000_000  # the ranks add up whole numbers


class Throughput:
    def __init__(
        self,
        stopwatch: Stopwatch,
        world: World,
        workers: int,
        *,
        is_remote: bool,
        has_large_jpegs: Callable[[], bool] = bool,
    ) -> None:
        self._stopwatch = stopwatch
        self._world = world
        self._cure = _cure(workers, is_remote)
        self._has_large_jpegs = has_large_jpegs
        self._starved_seconds: float | None = None  # the first stretch is left out: the workers start in it
        self._has_warned = False

    def measure(self, seconds: float, flops: float) -> tuple[dict[str, float], float]:
        """Of the stretch that just ended, the shares of its time and the FLOP rate. Means over the ranks."""
        spent = self._stopwatch.take()
        own = [round(_MICROSECONDS * each) for each in (seconds, *spent.values())]
        megaflops, whole, *parts = self._world.sum_on_host([round(flops / 1e6), *own])
        whole = max(1, whole, sum(parts))
        others = {str(name): part / whole for name, part in zip(spent, parts, strict=True)}
        self._watch_the_loader(others["data"], seconds)
        return {"compute": 1 - sum(parts) / whole, **others}, 1e6 * megaflops * _MICROSECONDS / whole

    def _watch_the_loader(self, share: float, seconds: float) -> None:
        is_starved = self._starved_seconds is not None and share > _STARVED_SHARE
        self._starved_seconds = (self._starved_seconds or 0) + seconds if is_starved else 0
        if self._starved_seconds >= _STARVED_SECONDS and not self._has_warned:
            self._has_warned = True
            message = f"Data loading is the bottleneck: training waits for data {share:.0%} of the time. {self._cure}."
            if self._world.is_main and self._has_large_jpegs():
                message += " These JPEGs are large, so --scaled-decoding would help."
            loader_log.warning(message)


def describe_throughput(shares: Mapping[str, float], flops: float) -> str:
    rate = f"{flops / 1e12:.3g} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.3g} GFLOP/s"
    return "  ".join([rate, *(f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.005)])


def _cure(workers: int, is_remote: bool) -> str:
    more_workers = f"Raise --workers (now {workers} per rank, with {usable_cores()} CPU cores available)"
    shrink = "store smaller images with --resize of `pack` or `reshard`"
    longer_reads = "start with a longer --read-run, " if is_remote else ""
    return f"{more_workers}, {longer_reads}or {shrink}"
