"""The lane order: an exact shuffle that reads shards whole, and needs only their sample counts.

The rows of the global batch are divided among lanes. Each pass lays the shards end to end in a new order, cuts that
sequence into a piece for each lane, and shuffles each piece within blocks. So a rank needs few shards at a time.
"""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from clipmill.contracts import Ref
from clipmill.data.leftovers import Stretch, joined, stretch_of, up_to_a_multiple
from clipmill.data.samplers import Numbers, Passes, weighted_places
from clipmill.distributed import split_evenly
from clipmill.seeds import derive_seed, scramble

K = TypeVar("K")
V = TypeVar("V")

LANES_PER_RANK = 4
FIRST_BLOCK = 1024  # or a shard, if that has fewer samples
_ATTEMPTS_IN_A_SHARD = 8
_FEWEST_STEPS_AHEAD = 4


class ShardPasses:
    """An endless stream of passes over the records, each with the shards in a new order.

    A shard stays on its side of each of the `cuts`, so that a node finds its shards of the last pass in its cache.
    """

    def __init__(self, counts: Numbers, cuts: Sequence[float], margin: int, seed: int) -> None:
        self.first_numbers = np.concatenate([[0], counts.cumsum()])
        self.size = int(self.first_numbers[-1])
        filled = np.flatnonzero(counts)
        self.mean_count = -(-self.size // len(filled))
        self._counts, self._seed = counts, seed
        self._dealt = filled[_permutation(len(filled), derive_seed(seed, "deal"))]
        ends, places = counts[self._dealt].cumsum(), np.array([int(cut * self.size) for cut in cuts], np.int64)
        before = np.searchsorted(places, ends - counts[self._dealt] - margin, side="right")
        is_on_a_cut = np.searchsorted(places, ends + margin) > before
        begins_a_group = is_on_a_cut | np.roll(is_on_a_cut, 1)
        self._groups = begins_a_group.cumsum()
        self._orders: OrderedDict[int, tuple[Numbers, Numbers]] = OrderedDict()

    def between(self, start: int, stop: int) -> Numbers:
        parts = []
        for number in range(start // self.size, (stop - 1) // self.size + 1):
            shards, starts = remembered(self._orders, number, self._order, most=4)
            offset = number * self.size
            places = np.arange(max(0, start - offset), min(self.size, stop - offset))
            own = np.searchsorted(starts, places, side="right") - 1
            parts.append(self.first_numbers[shards[own]] + places - starts[own])
        return np.concatenate(parts)

    def shard_around(self, record: int) -> range:
        shard = int(np.searchsorted(self.first_numbers, record, side="right")) - 1
        return range(*self.first_numbers[shard : shard + 2].tolist())

    def _order(self, number: int) -> tuple[Numbers, Numbers]:
        keys = scramble(np.arange(len(self._dealt), dtype=np.uint64), derive_seed(self._seed, number))
        shards = self._dealt[np.lexsort((keys, self._groups))]
        return shards, self._counts[shards].cumsum() - self._counts[shards]


class LaneSampler:
    """Every record once in each pass, or with `factors` as `WeightedSampler` has it.

    `shard_counts` is None for a source that is read by position, and shuffled as a whole.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        shard_counts: Sequence[Numbers | None],
        factors: Sequence[float] | None,
        *,
        batch_size: int,
        lanes: int,
        block: int,
        read_run: int,
        seed: int,
    ) -> None:
        self._batch_size, self._block, self._seed = batch_size, block, seed
        self._places = list(sizes) if factors is None else weighted_places(sizes, factors)
        self._pass_size = sum(self._places)
        self._first_records = [0, *itertools.accumulate(sizes)]
        # Groups of lanes have the same rows as the ranks of a job with that many.
        per_group = 1 if lanes % LANES_PER_RANK else LANES_PER_RANK
        groups = split_evenly(range(batch_size), lanes // per_group)
        self._lanes = [rows for group in groups for rows in split_evenly(group, per_group) if rows]
        self._first_rows = [rows.start for rows in self._lanes]
        cuts = [group.start / batch_size for group in groups[1:] if group]
        margin = batch_size // 4 + len(sizes) + 1  # how far a cut moves, since a pass may end within a batch
        self._streams = [
            Passes(size, read_run, key) if counts is None else ShardPasses(counts, cuts, margin, key)
            for number, (size, counts) in enumerate(zip(sizes, shard_counts, strict=True))
            for key in [derive_seed(seed, "source", number)]
        ]
        self._sample_key = derive_seed(seed, "sample")
        self._blocks: OrderedDict[tuple[int, ...], Numbers] = OrderedDict()
        self._most_blocks = 2 * LANES_PER_RANK

    @property
    def steps_ahead(self) -> int:
        """How early a shard is to be asked for: half a block, so that two blocks at most are held at once."""
        return max(_FEWEST_STEPS_AHEAD, self._block // (2 * len(self._lanes[0])))

    def refs(self, step: int, rows: range) -> list[Ref]:
        positions = np.arange(rows.start, rows.stop, dtype=np.uint64) + np.uint64(step * self._batch_size)
        return list(map(Ref, self.records(step, rows), scramble(positions, self._sample_key).tolist()))

    def records(self, step: int, rows: range) -> list[int]:
        lanes = self._lanes_of(rows)
        records = [record for lane in lanes for part in self._lane_in_step(lane, step) for record in part.tolist()]
        return records[rows.start - self._first_rows[lanes.start] :][: len(rows)]

    def substitute(self, ref: Ref, attempt: int) -> Ref:
        """From the same shard, which is at hand. If that is all damaged, its samples turn to the same other one."""
        source = bisect.bisect_right(self._first_records, ref.record) - 1
        stream, first = self._streams[source], self._first_records[source]
        peers = range(stream.size)
        if isinstance(stream, ShardPasses):
            peers = stream.shard_around(ref.record - first)
            if turn := attempt // _ATTEMPTS_IN_A_SHARD:
                peers = stream.shard_around(derive_seed(self._seed, peers.start, turn) % stream.size)
        return Ref(first + peers[derive_seed(ref.seed, attempt) % len(peers)], ref.seed)

    def leftover(self, source: int, taken: int) -> Stretch:
        """What the first `taken` samples leave of a source's pass."""
        rest, places = up_to_a_multiple(taken, self._pass_size), self._places[source]
        begin, passes = rest.stop - self._pass_size, rest.stop // self._pass_size
        parts = []
        for lane, rows in enumerate(self._lanes if rest else ()):
            low = self._count(range(rows.start), begin, rest.stop)
            ends = low, low + self._count(rows, begin, taken), low + self._count(rows, begin, rest.stop)
            start, done, stop = ((passes - 1) * places + self._by_source(end)[source] for end in ends)
            parts += self._rest_of_piece(source, lane, range(start, stop), done - start, passes == 1)
        stream = self._streams[source]  # whose own pass may go on beyond the mixture's
        return joined([*parts, stretch_of(stream.between, up_to_a_multiple(passes * places, stream.size))])

    def _lanes_of(self, rows: range) -> range:
        """And make room for their blocks."""
        lanes = range(
            bisect.bisect_right(self._first_rows, rows.start) - 1, bisect.bisect_left(self._first_rows, rows.stop)
        )
        self._most_blocks = max(self._most_blocks, 4 * (len(lanes) + 2 * LANES_PER_RANK) * len(self._streams))
        return lanes

    def _lane_in_step(self, lane: int, step: int) -> Iterator[Numbers]:
        rows, size = self._lanes[lane], self._pass_size
        start, stop = step * self._batch_size + rows.start, step * self._batch_size + rows.stop
        for number in range(start // size, (stop - 1) // size + 1):
            begin, end = number * size, (number + 1) * size
            # The lane's piece of the pass, and this step's part of the piece.
            low = self._count(range(rows.start), begin, end)
            high = low + self._count(rows, begin, end)
            first, last = (low + self._count(rows, begin, position) for position in (max(start, begin), min(stop, end)))
            by_source = zip(*map(self._by_source, (low, high, first, last)), strict=True)
            for source, (own_low, own_high, own_first, own_last) in enumerate(by_source):
                piece = range(number * self._places[source] + own_low, number * self._places[source] + own_high)
                yield from self._from_piece(source, lane, piece, own_first - own_low, own_last - own_low, not number)

    def _count(self, rows: range, begin: int, end: int) -> int:
        """How many of the run's samples from `begin` to `end` are in those rows."""

        def before(position: int) -> int:
            steps, row = divmod(position, self._batch_size)
            return steps * len(rows) + min(max(row - rows.start, 0), len(rows))

        return before(end) - before(begin)

    def _by_source(self, place: int) -> list[int]:
        """How many of a pass's first places go to each source. They take turns as evenly as can be."""
        counts, left = [], self._pass_size
        for places in self._places:
            counts.append(place * places // left if left else 0)
            place, left = place - counts[-1], left - places
        return counts

    def _from_piece(
        self, source: int, lane: int, piece: range, first: int, last: int, grows: bool
    ) -> Iterator[Numbers]:
        while first < last:
            start, stop = self._block_around(source, first, grows)
            block = piece[::-1][start:stop][::-1] if self._is_reversed(source, lane) else piece[start:stop]
            records = remembered(self._blocks, (source, block.start, block.stop), self._records_of, self._most_blocks)
            yield records[first - start : last - start]
            first = stop

    def _rest_of_piece(self, source: int, lane: int, piece: range, done: int, grows: bool) -> list[Stretch]:
        """Shard by shard, in the order of the stream, so that the next lanes too need few shards at a time."""
        stream = partial(self._stream_between, source)
        if not isinstance(self._streams[source], ShardPasses):
            return [stretch_of(stream, piece[done:])]
        stop = min(len(piece), self._block_around(source, done, grows)[1])
        begun = Stretch(stop - done, partial(self._rest_of_block, source, lane, piece, range(done, stop), grows))
        if self._is_reversed(source, lane):
            return [stretch_of(stream, piece[: len(piece) - stop]), begun]
        return [begun, stretch_of(stream, piece[stop:])]

    def _rest_of_block(
        self, source: int, lane: int, piece: range, rest: range, grows: bool, start: int, stop: int
    ) -> Numbers:
        [records] = self._from_piece(source, lane, piece, rest.start, rest.stop, grows)
        return np.sort(records)[start:stop] - self._first_records[source]

    def _is_reversed(self, source: int, lane: int) -> bool:
        """Neighbouring lanes go opposite ways, so that they need the shard between them at the same time."""
        return isinstance(self._streams[source], ShardPasses) and lane % 2 == 0

    def _block_around(self, source: int, place: int, grows: bool) -> tuple[int, int]:
        stream, smallest = self._streams[source], self._block
        if grows and isinstance(stream, ShardPasses):
            smallest = min(smallest, stream.mean_count, FIRST_BLOCK)
        return _block_around(place, smallest, self._block)

    def _stream_between(self, source: int, start: int, stop: int) -> Numbers:
        return self._streams[source].between(start, stop)

    def _records_of(self, block: tuple[int, ...]) -> Numbers:
        source, start, stop = block
        records = self._stream_between(source, start, stop)
        if isinstance(self._streams[source], ShardPasses):
            records = records[_permutation(stop - start, derive_seed(self._seed, "block", *block))]
        return self._first_records[source] + records


def _block_around(place: int, smallest: int, largest: int) -> tuple[int, int]:
    """Blocks double from the smallest to the largest, so that step 1 waits for few shards."""
    start, size = 0, smallest
    while size < largest and place >= start + size:
        start += size
        size = min(start, largest)
    start += (place - start) // size * size
    return start, start + size


def _permutation(size: int, key: int) -> Numbers:
    return np.argsort(scramble(np.arange(size, dtype=np.uint64), key))  # without ties, since `scramble` is one to one


def remembered(kept: OrderedDict[K, V], key: K, make: Callable[[K], V], most: int) -> V:
    if key not in kept:
        kept[key] = make(key)
        if len(kept) > most:
            kept.popitem(last=False)
    kept.move_to_end(key)
    return kept[key]
