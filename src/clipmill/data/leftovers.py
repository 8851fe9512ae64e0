"""What an order of the data leaves of a source's current pass, for the next order to take first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from clipmill.data.samplers import Numbers, ShuffleSampler, WeightedSampler
from clipmill.sources.records import Team, share_of
from clipmill.terminal import track

_CHUNK = 4096
_CHUNKS_AT_ONCE = 16


@dataclass(frozen=True)
class Stretch:
    """A sequence of a source's records, which is computed only where it is read."""

    length: int
    stream: Callable[[int, int], Numbers]  # the records between two places
    first: int = 0  # its place in the stream

    def between(self, start: int, stop: int) -> Numbers:
        return self.stream(self.first + start, self.first + stop) if start < stop else np.empty(0, np.int64)


def stretch_of(stream: Callable[[int, int], Numbers], places: range) -> Stretch:
    return Stretch(len(places), stream, places.start)


def joined(parts: Sequence[Stretch]) -> Stretch:
    starts = np.cumsum([0, *(part.length for part in parts)])
    return Stretch(int(starts[-1]), partial(_across, starts, partial(_in_part, parts)))


def up_to_a_multiple(start: int, size: int) -> range:
    return range(start, -(-start // size) * size)


def indexed_leftovers(sampler: ShuffleSampler, sizes: Sequence[int], taken: int, team: Team) -> list[Stretch]:
    """For each source, after the sampler's first `taken` samples. Every rank calls this."""
    rest = up_to_a_multiple(taken, sampler.pass_size)
    if len(sizes) == 1:
        return [stretch_of(sampler.between, rest)]
    # The sources are shuffled together, so only going through the rest of the pass tells what each has left.
    firsts, chunks = np.cumsum([0, *sizes]), rest[::_CHUNK]
    own = share_of(len(chunks), team)
    counts = team.on_all(partial(_count_by_source, sampler, firsts, rest[own.start * _CHUNK : own.stop * _CHUNK]))
    starts = np.concatenate([np.zeros((1, len(sizes)), np.int64), *counts]).cumsum(axis=0).T.copy()
    leftovers = []
    for source, size in enumerate(sizes):
        in_chunk = partial(_in_chunk, sampler, rest, range(*firsts[source : source + 2]))
        parts = [Stretch(int(starts[source, -1]), partial(_across, starts[source], in_chunk))]
        if isinstance(sampler, WeightedSampler):  # the source's own pass may go on beyond the mixture's
            end = rest.stop // sampler.pass_size * sampler.places[source]
            parts.append(stretch_of(sampler.streams[source].between, up_to_a_multiple(end, size)))
        leftovers.append(joined(parts))
    return leftovers


def _count_by_source(sampler: ShuffleSampler, firsts: Numbers, places: range) -> Numbers:
    """A row for each chunk of the places."""
    sources, starts = len(firsts) - 1, places[:: _CHUNK * _CHUNKS_AT_ONCE]
    counts = [np.zeros((0, sources), np.int64)]
    for start in track(starts, "finding the position in each source", len(starts)):
        records = sampler.between(start, min(start + starts.step, places.stop))
        cells = np.arange(len(records)) // _CHUNK * sources + np.searchsorted(firsts, records, side="right") - 1
        counts.append(np.bincount(cells, minlength=-(-len(records) // _CHUNK) * sources).reshape(-1, sources))
    return np.concatenate(counts)


def _in_chunk(sampler: ShuffleSampler, places: range, own: range, chunk: int, start: int, stop: int) -> Numbers:
    places = places[chunk * _CHUNK : (chunk + 1) * _CHUNK]
    records = sampler.between(places.start, places.stop)
    return records[(records >= own.start) & (records < own.stop)][start:stop] - own.start


def _in_part(parts: Sequence[Stretch], part: int, start: int, stop: int) -> Numbers:
    return parts[part].between(start, stop)


def _across(starts: Numbers, in_part: Callable[[int, int, int], Numbers], start: int, stop: int) -> Numbers:
    records = []
    while start < stop:
        part = int(np.searchsorted(starts, start, side="right")) - 1
        first, end = int(starts[part]), min(stop, int(starts[part + 1]))
        records.append(in_part(part, start - first, end - first))
        start = end
    return np.concatenate(records)
