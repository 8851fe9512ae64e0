"""The order of the data after a change of the mixture, or in the lane order of the batch size.

Each source first gives what the order before left of its pass, and then passes of its own. The sources take turns
within each lane, so the number of samples that each has given follows from the position by arithmetic.
"""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from clipmill.config.course import DataOrder
from clipmill.config.naflex import batch_sizes_of
from clipmill.contracts import Ref, Sampler
from clipmill.data.lane_sampler import LaneSampler, remembered
from clipmill.data.leftovers import Stretch, indexed_leftovers, joined, stretch_of
from clipmill.data.samplers import Numbers, ShuffleSampler, WeightedSampler
from clipmill.data.training_data import TrainingData
from clipmill.options.base import resolved
from clipmill.options.common import CommonOptions
from clipmill.schedules import BatchSizes
from clipmill.seeds import derive_seed, scramble
from clipmill.sources.records import Team

_LONGEST_TURN = 1 << 30  # so that the product of two weights fits in 64 bits
_ENDLESS = 1 << 62


class ContinuedSampler(LaneSampler):
    """It has one lane unless shards are read whole. Step n begins n batches and `offset` samples into the order."""

    def __init__(
        self,
        order: DataOrder,
        shard_counts: Sequence[Numbers | None],
        leftovers: Sequence[Stretch],
        batch_size: int,
        offset: int,
    ) -> None:
        lanes = order.lanes
        super().__init__(
            order.sizes,
            shard_counts,
            order.factors,
            batch_size=batch_size,
            lanes=lanes.count if lanes else 1,
            block=lanes.block if lanes else 1,
            read_run=order.read_run,
            seed=derive_seed(order.seed, "continued", order.first_sample),
        )
        self._offset = offset
        self._is_in_lanes = [counts is not None for counts in shard_counts]
        self._left = [leftover.length for leftover in leftovers]
        self._sequences = [
            joined([leftover, Stretch(_ENDLESS, stream.between)])
            for leftover, stream in zip(leftovers, self._streams, strict=True)
        ]
        divisor = -(-self._pass_size // _LONGEST_TURN)
        self._weights = [-(-places // divisor) for places in self._places]
        self._lane_starts = np.array(self._first_rows)
        self._lane_widths = np.array([len(rows) for rows in self._lanes])
        # Each lane begins elsewhere in the turn, or a rare source would come in all of them at once.
        keys = scramble(np.arange(len(self._lanes), dtype=np.uint64), self._seed)
        self._shifts = (keys % np.uint64(sum(self._weights))).astype(np.int64)
        self._marks: OrderedDict[tuple[int, int], Numbers] = OrderedDict()

    @property
    def steps_ahead(self) -> int:
        return super().steps_ahead if any(self._is_in_lanes) else 0

    def refs(self, step: int, rows: range) -> list[Ref]:
        positions = np.arange(rows.start, rows.stop, dtype=np.uint64) + np.uint64(self._position(step))
        return list(map(Ref, self.records(step, rows), scramble(positions, self._sample_key).tolist()))

    def records(self, step: int, rows: range) -> list[int]:
        records: list[int] = []
        for lane in self._lanes_of(rows):
            own = range(max(rows.start, self._lanes[lane].start), min(rows.stop, self._lanes[lane].stop))
            position = self._position(step) + own.start
            draws = self._draws(position)[lane] + np.arange(len(own) + 1)
            counts, totals = self._given(draws, lane), self._given_by_lanes(position).sum(axis=1).tolist()
            in_lane = np.empty(len(own), np.int64)
            for source in np.flatnonzero(counts[:, -1] > counts[:, 0]).tolist():
                first, last = counts[source, [0, -1]].tolist()
                parts = self._from_source(source, lane, range(first, last), totals[source])
                in_lane[np.diff(counts[source]) > 0] = np.concatenate(list(parts))
            records += in_lane.tolist()
        return records

    def leftover(self, source: int, taken: int) -> Stretch:
        given = self._given_by_lanes(taken)[source]
        total, sequence = int(given.sum()), self._sequences[source]
        current = self._pass_around(source, total)
        if total == current.start >= self._left[source]:
            return joined([])
        if total == current.start or not self._is_in_lanes[source]:
            return stretch_of(sequence.between, range(total, current.stop))
        parts = []
        for lane, count in enumerate(given.tolist()):
            piece, before = self._piece(source, lane, current)
            parts += self._rest_of_piece(source, lane, piece, count - before, not current.start)
        return joined(parts)

    def _stream_between(self, source: int, start: int, stop: int) -> Numbers:
        return self._sequences[source].between(start, stop)

    def _position(self, step: int) -> int:
        return step * self._batch_size + self._offset

    def _draws(self, position: int) -> Numbers:
        """How many of the first samples are in each lane."""
        steps, row = divmod(position, self._batch_size)
        return steps * self._lane_widths + np.clip(row - self._lane_starts, 0, self._lane_widths)

    def _given(self, draws: Numbers, lanes: int | slice) -> Numbers:
        """For each source, how many of a lane's first draws are its own."""
        shifts = np.broadcast_to(self._shifts[lanes], draws.shape)
        places, left, counts = np.stack([shifts, shifts + draws]), sum(self._weights), []
        for weight in self._weights:
            turns, within = np.divmod(places, max(1, left))
            own = turns * weight + within * weight // max(1, left)
            counts.append(own[1] - own[0])
            places, left = places - own, left - weight
        return np.stack(counts)

    def _given_by_lanes(self, position: int) -> Numbers:
        return self._given(self._draws(position), slice(None))

    def _pass_around(self, source: int, place: int) -> range:
        """What was left over counts as the first."""
        left, size = self._left[source], self._streams[source].size
        start = place - (place - left) % size
        return range(left) if place < left else range(start, start + size)

    def _from_source(self, source: int, lane: int, own: range, total: int) -> Iterator[Numbers]:
        """The lane's `own` samples of a source, which has given `total` in all lanes before them."""
        if not self._is_in_lanes[source]:
            yield self._first_records[source] + self._stream_between(source, total, total + len(own))
            return
        while own:
            current = self._pass_around(source, total)
            piece, before = self._piece(source, lane, current)
            count, first = min(len(own), current.stop - total), own.start - before
            yield from self._from_piece(source, lane, piece, first, first + count, not current.start)
            own, total = own[count:], total + count

    def _piece(self, source: int, lane: int, current: range) -> tuple[range, int]:
        """The lane's piece of one of the source's passes, and how many samples it had of the passes before."""
        before, after = (
            remembered(self._marks, (source, total), self._mark, most=8 * len(self._streams))
            for total in (current.start, current.stop)
        )
        start = current.start + int((after - before)[:lane].sum())
        return range(start, start + int(after[lane] - before[lane])), int(before[lane])

    def _mark(self, key: tuple[int, int]) -> Numbers:
        """How many samples each lane has had of a source, once that has given so many in all."""
        source, total = key
        # A lane is less than two samples a source behind its share.
        most = (total + 2 * len(self._lanes) * len(self._weights)) * sum(self._weights) // self._weights[source] + 1
        position = bisect.bisect_left(
            range(min(most, _ENDLESS)), total, key=lambda position: self._given_by_lanes(position)[source].sum()
        )
        return self._given_by_lanes(position)[source]


@dataclass(frozen=True)
class Shifted:
    """A sampler's samples from `offset` on, which may be negative, as if they were one long sequence."""

    sampler: Sampler
    batch_size: int
    offset: int
    sizes: BatchSizes | None = None  # into which the sequence is cut, if those are not the sampler's own

    def refs(self, step: int, rows: range) -> list[Ref]:
        size = self.batch_size
        step, first = divmod(BatchSizes.of(self.sizes or size).samples_in(step) + self.offset + rows.start, size)
        last = first + len(rows)
        parts = (range(max(0, first - start), min(size, last - start)) for start in range(0, last, size))
        return [ref for later, part in enumerate(parts) if part for ref in self.sampler.refs(step + later, part)]

    def substitute(self, ref: Ref, attempt: int) -> Ref:
        return self.sampler.substitute(ref, attempt)


def continued_sampler(
    data: TrainingData, config: CommonOptions, orders: Sequence[DataOrder], sample_offset: int, team: Team
) -> Sampler:
    """For the last of a run's `orders`. Step n follows n batches and `sample_offset` samples. Every rank calls this."""
    if (sizes := batch_sizes_of(config)).vary:
        even = _in_even_batches(data, config, orders, orders[-1].first_sample, team)
        return Shifted(even, resolved(config.global_batch_size), sample_offset - orders[-1].first_sample, sizes)
    return _in_even_batches(data, config, orders, sample_offset, team)


def _in_even_batches(
    data: TrainingData, config: CommonOptions, orders: Sequence[DataOrder], sample_offset: int, team: Team
) -> Sampler:
    batch_size, now = resolved(config.global_batch_size), orders[-1]
    taken = [after.first_sample - order.first_sample for order, after in itertools.pairwise(orders)]
    offset = sample_offset - now.first_sample
    if len(orders) > 1 and type(data).sampler is TrainingData.sampler:
        return sampler_after(orders, dict(zip(now.ids, data.shard_counts, strict=True)), batch_size, offset, team)
    # A recipe's own sampler goes on from the number of samples that it has given of this data.
    offset += sum(count for order, count in zip(orders, taken, strict=False) if order.ids == now.ids)
    return Shifted(data.sampler(config), batch_size, offset) if offset else data.sampler(config)


def sampler_after(
    orders: Sequence[DataOrder], shard_counts: dict[str, Numbers | None], batch_size: int, offset: int, team: Team
) -> ContinuedSampler:
    """`shard_counts` has the last order's sources. What is left of any others does not matter."""
    leftovers = _first_leftovers(orders[0], shard_counts, orders[1].first_sample - orders[0].first_sample, team)

    def sampler_of(order: DataOrder, batch_size: int, offset: int) -> ContinuedSampler:
        own = [leftovers.get(name, joined([])) for name in order.ids]
        return ContinuedSampler(order, [shard_counts.get(name) for name in order.ids], own, batch_size, offset)

    for order, after in itertools.pairwise(orders[1:]):
        sampler = sampler_of(order, order.lanes.batch_size if order.lanes else 1, 0)
        taken = after.first_sample - order.first_sample
        leftovers |= {name: sampler.leftover(n, taken) for n, name in enumerate(order.ids) if name in shard_counts}
    return sampler_of(orders[-1], batch_size, offset)


def _first_leftovers(
    order: DataOrder, shard_counts: dict[str, Numbers | None], taken: int, team: Team
) -> dict[str, Stretch]:
    if shard_counts.keys().isdisjoint(order.ids):
        return {}
    if lanes := order.lanes:
        counts, settings = list(map(shard_counts.get, order.ids)), {"read_run": order.read_run, "seed": order.seed}
        in_lanes = LaneSampler(
            order.sizes,
            counts,
            order.factors,
            batch_size=lanes.batch_size,
            lanes=lanes.count,
            block=lanes.block,
            **settings,
        )
        return {name: in_lanes.leftover(n, taken) for n, name in enumerate(order.ids) if name in shard_counts}
    sampler = ShuffleSampler(sum(order.sizes), 1, order.read_run, order.seed)
    if order.factors:
        sampler = WeightedSampler(order.sizes, order.factors, 1, order.read_run, order.seed)
    return dict(zip(order.ids, indexed_leftovers(sampler, order.sizes, taken, team), strict=True))
