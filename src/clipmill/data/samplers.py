"""The order of the data, as a pure function of the seed and the step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clipmill.contracts import Ref
from clipmill.seeds import Words, derive_seed, permute, scramble

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Passes:
    """An endless stream of passes over `range(size)`, each with its runs of neighbours in a new order."""

    size: int
    run: int
    seed: int

    def at(self, positions: Words) -> Words:
        passes, places = np.divmod(positions, np.uint64(self.size))
        keys = scramble(passes, self.seed)
        slots, within = np.divmod(places, np.uint64(self.run))
        whole_runs = self.size // self.run
        shuffled = slots < whole_runs  # a shorter run is left over, and ends the pass
        slots[shuffled] = permute(slots[shuffled], whole_runs, keys[shuffled])
        # Each pass also cuts the runs elsewhere, so that neither they nor the leftover repeat.
        rotation = scramble(keys, self.seed) % np.uint64(self.size)
        return (slots * np.uint64(self.run) + within + rotation) % np.uint64(self.size)

    def between(self, start: int, stop: int) -> Numbers:
        return self.at(np.arange(start, stop, dtype=np.uint64)).astype(np.int64)


class ShuffleSampler:
    """Every record once in each pass."""

    def __init__(self, size: int, batch_size: int, read_run: int, seed: int) -> None:
        self._batch_size = batch_size
        self.pass_size = size
        self._order = Passes(size, read_run, derive_seed(seed, "order"))
        self._sample_key = derive_seed(seed, "sample")

    def refs(self, step: int, rows: range) -> list[Ref]:
        positions = np.arange(rows.start, rows.stop, dtype=np.uint64) + np.uint64(step * self._batch_size)
        return list(map(Ref, self._records(positions).tolist(), scramble(positions, self._sample_key).tolist()))

    def between(self, start: int, stop: int) -> Numbers:
        return self._records(np.arange(start, stop, dtype=np.uint64)).astype(np.int64)

    def substitute(self, ref: Ref, attempt: int) -> Ref:
        peers = self._peers(ref.record)
        return Ref(peers[derive_seed(ref.seed, attempt) % len(peers)], ref.seed)

    def _records(self, positions: Words) -> Words:
        return self._order.at(positions)

    def _peers(self, record: int) -> range:
        """The records that may stand in for this one."""
        return range(self._order.size)


def weighted_places(sizes: Sequence[int], factors: Sequence[float]) -> list[int]:
    """How many samples of a pass each source gives."""
    weights = [size * factor for size, factor in zip(sizes, factors, strict=True)]
    return [max(1, round(sum(sizes) * weight / sum(weights))) if weight else 0 for weight in weights]


class WeightedSampler(ShuffleSampler):
    """Sources laid end to end, each with a share in proportion to its size times its factor.

    A pass gives each source a fixed number of places, which it fills from its own stream of passes.
    So after each pass, the visits to a source's samples differ by at most one, whatever its factor.
    """

    def __init__(self, sizes: Sequence[int], factors: Sequence[float], batch_size: int, read_run: int, seed: int):
        self.places = weighted_places(sizes, factors)
        super().__init__(sum(self.places), batch_size, read_run, seed)
        self.streams = [Passes(size, read_run, derive_seed(seed, "source", n)) for n, size in enumerate(sizes)]
        self._first_place = np.cumsum([0, *self.places], dtype=np.uint64)
        self._first_record = np.cumsum([0, *sizes], dtype=np.uint64)

    def _records(self, positions: Words) -> Words:
        passes = positions // np.uint64(self._order.size)
        places = self._order.at(positions)
        sources = np.searchsorted(self._first_place, places, side="right") - 1
        records = np.empty_like(places)
        for source in np.unique(sources).tolist():
            own = sources == source
            in_stream = passes[own] * np.uint64(self.places[source]) + places[own] - self._first_place[source]
            records[own] = self._first_record[source] + self.streams[source].at(in_stream)
        return records

    def _peers(self, record: int) -> range:
        source = int(np.searchsorted(self._first_record, np.uint64(record), side="right")) - 1
        return range(int(self._first_record[source]), int(self._first_record[source + 1]))
