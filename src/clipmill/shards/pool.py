"""Indexed shards as one numbered sequence of samples."""

import bisect
import hashlib
import itertools
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import ClipmillError
from clipmill.parallel import map_in_threads
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.index import ENTRY, ShardIndex, ShardSummary, build_index, cached_index, stored_indexes
from clipmill.shards.layouts import Layout
from clipmill.shards.samples import ReadRanges, Span, read_samples
from clipmill.shards.tar import DamagedTarError
from clipmill.storage.disk import read_open_ranges
from clipmill.storage.files import read_ranges, status_of
from clipmill.storage.node_cache import NodeCache, NoRoomError, in_background, name_for
from clipmill.storage.service import REQUESTS_IN_FLIGHT, ChangedError, Status
from clipmill.storage.urls import Url, is_url

_MAX_OPEN_INDEXES = 65536
_SHARDS_PER_CHUNK = 65536
_WORTH_WAITING_BYTES = 32 << 20

# Given all of a shard's index entries and a way to read the shard, it gives them with more filled in.
Complete = Callable[[ShardSummary, NDArray[np.void], ReadRanges], NDArray[np.void]]


class StoredSample(NamedTuple):
    key: str
    members: Mapping[str, bytes]
    shard: str


class _OpenShard(NamedTuple):
    stored: ShardIndex
    gaps: Sequence[int]  # for each unusable sample, how many usable ones come before it
    status: Status


class Pool:
    """Numbers, in stored order, the samples whose layout passes `can_use`."""

    def __init__(self, catalog: ShardCatalog, can_use: Callable[[Layout], bool], cache: str | None) -> None:
        self.shards = catalog.shards
        self._counts = catalog.counts(can_use)
        self.first_numbers = array("q", np.concatenate([[0], self._counts.cumsum()]).tobytes())
        self.is_remote = any(map(is_url, [*self.shards[:1], *self.shards[-1:]]))
        self.total_bytes = int(catalog.rows["size"].sum())
        self.node_cache: NodeCache | None = None  # for remote shards
        self._asked_for: set[str] = set()
        self._catalog = catalog
        self._can_use = can_use
        self._cache = cache
        self._open: dict[int, _OpenShard] = {}

    def __len__(self) -> int:
        return self.first_numbers[-1]

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the samples and their order, wherever the shards are kept."""
        digest, filled = hashlib.sha256(), np.flatnonzero(self._counts)
        for first in range(0, len(filled), _SHARDS_PER_CHUNK):
            piece = filled[first : first + _SHARDS_PER_CHUNK]
            pairs = zip(self._catalog.rows["digest"][piece].tolist(), self._counts[piece].tolist(), strict=True)
            text = " ".join([f"{own.hex()}:{count}" for own, count in pairs])
            digest.update((f" {text}" if first else text).encode())
        return digest.hexdigest()[:16]

    def read(self, numbers: Sequence[int], images: Sequence[str] | None = None) -> list[StoredSample]:
        """Neighbours are read together. Given the extensions of `images`, other large members are read on demand."""
        groups = [list(group) for _, group in itertools.groupby(sorted(set(numbers)), self._shard_of)]
        found = map_in_threads(partial(self._read_in_one_shard, images=images), groups, self._threads(len(groups)))
        samples = dict(itertools.chain.from_iterable(found))
        return [samples[number] for number in numbers]

    def entries(self, complete: Complete | None = None) -> Iterator[tuple[int, NDArray[np.void]]]:
        """Each shard's number, and the index entries of its usable samples."""
        filled = np.flatnonzero(self._counts).tolist()
        found = map_in_threads(partial(self.entries_of, complete=complete), filled, self._threads(len(self.shards)))
        return zip(filled, found, strict=True)

    def entries_of(self, shard: int, complete: Complete | None = None) -> NDArray[np.void]:
        if not self._counts[shard]:
            return np.zeros(0, ENTRY)
        with self._reading(shard) as (index, _, status):
            entries = index.entries()
            if complete:
                entries = complete(index.summary, entries, partial(self._read_ranges, self.shards[shard], status))
        return entries[self._usable(index, entries)]

    def _read_ranges(self, path: str, status: Status, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        if self.node_cache and ranges and (copy := self._copy(self.node_cache, path, status)):
            with copy:
                return read_open_ranges(copy.fileno(), ranges)
        return read_ranges(path, ranges, like=status)

    def _copy(self, cache: NodeCache, path: str, status: Status) -> BinaryIO | None:
        """A large shard is read by ranges until it has arrived, and so is one that was evicted."""
        name = f"{name_for(path, status.size, status.modified_ns)}.tar"
        if (copy := cache.open(name)) or (name in self._asked_for and not cache.is_coming(name)):
            return copy
        chunks = partial(Url(path).service.chunks, path, like=status)
        is_new = name not in self._asked_for
        self._asked_for.add(name)
        if status.size <= _WORTH_WAITING_BYTES:
            with suppress(NoRoomError):
                return cache.fetch(name, status.size, chunks)
        elif is_new:
            in_background(partial(cache.fill, name, status.size, chunks))
        return None

    def _threads(self, tasks: int) -> int:
        return min(tasks, REQUESTS_IN_FLIGHT) if self.is_remote else 1

    def _read_in_one_shard(self, numbers: list[int], images: Sequence[str] | None) -> list[tuple[int, StoredSample]]:
        shard = self._shard_of(numbers[0])
        path, places = self.shards[shard], [number - self.first_numbers[shard] for number in numbers]

        def read(*, check_first: bool) -> list[tuple[int, StoredSample]]:
            with self._reading(shard, check_first=check_first) as (index, gaps, status):
                runs = _runs([place + bisect.bisect_right(gaps, place) for place in places])
                ranges = zip(index.byte_ranges(runs), runs, strict=True)
                spans = [Span(start, end, stop - first) for (start, end), (first, stop) in ranges]
                found = read_samples(partial(self._read_ranges, path, status), spans, images)
                return list(zip(numbers, (StoredSample(*sample, path) for sample in found), strict=True))

        try:
            return read(check_first=not self.is_remote)  # a service's answer shows a change by itself
        except ChangedError:
            return read(check_first=True)  # the same samples may have been uploaded again

    def _shard_of(self, number: int) -> int:
        return bisect.bisect_right(self.first_numbers, number) - 1

    def _usable(self, index: ShardIndex, entries: NDArray[np.void]) -> NDArray[np.bool_]:
        return np.array([self._can_use(layout) for layout in index.summary.layouts])[entries["layout"]]

    @contextmanager
    def _reading(self, shard: int, *, check_first: bool = False) -> Iterator[_OpenShard]:
        path = self.shards[shard]
        try:
            opened = self._open.get(shard)
            if not opened or (check_first and opened.status != status_of(path)):
                if len(self._open) >= _MAX_OPEN_INDEXES:
                    self._open.clear()
                opened = self._open[shard] = self._open_shard(shard, check_first)
            yield opened
        except OSError as error:
            raise ClipmillError(
                f"Cannot read {error.filename or path}: {error.strerror}. Run the same command again when it is "
                "available."
            ) from None
        except (DamagedTarError, ValueError):
            raise ClipmillError(f"{path} has changed since it was indexed. Restore it to continue this job.") from None

    def _open_shard(self, shard: int, check_first: bool) -> _OpenShard:
        path, (status, digest) = self.shards[shard], self._catalog.expected(shard)
        unchecked = () if check_first else stored_indexes(path, self._cache)
        if not (index := next((each for each in unchecked if each.summary.digest == digest), None)):
            status = status_of(path)
            index = cached_index(path, self._cache, status) or build_index(path, self._cache)
        if index.summary.digest != digest:
            raise DamagedTarError
        unusable = index.places_of([n for n, layout in enumerate(index.summary.layouts) if not self._can_use(layout)])
        return _OpenShard(index, array("I", (place - before for before, place in enumerate(unusable))), status)


def _runs(ascending: list[int]) -> list[tuple[int, int]]:
    """Join consecutive numbers into (first, last + 1)."""
    runs: list[tuple[int, int]] = []
    for number in ascending:
        if runs and runs[-1][1] == number:
            runs[-1] = runs[-1][0], number + 1
        else:
            runs.append((number, number + 1))
    return runs
