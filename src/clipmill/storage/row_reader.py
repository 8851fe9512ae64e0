"""Reading rows of a fixed size from large files, on a disk or in a bucket."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from clipmill.parallel import map_in_threads
from clipmill.storage.disk import read_open_ranges
from clipmill.storage.files import read_ranges, threads_for
from clipmill.storage.node_cache import NodeCache, NoRoomError, name_for
from clipmill.storage.urls import Url, is_url

_BLOCK_BYTES = 16 << 20
_BRIDGED_BYTES = 128 << 10  # reading through such a gap is quicker than another request
_REQUESTS_WORTH_A_BLOCK = 3
_MOST_COUNTED_BLOCKS = 1024


class Row(NamedTuple):
    file: str
    number: int


class _Block(NamedTuple):
    file: str
    rows: range


class _Visit(NamedTuple):
    block: _Block
    runs: list[range]  # of rows
    wants_copy: bool


class RowReader:
    """A remote file is read by ranges. A block of it that is asked for again and again goes to the node's cache.

    So reads that stay in one region cost a few requests for each block, and scattered ones download no block in vain.
    """

    def __init__(self, row_bytes: int, cache: NodeCache, version: str) -> None:
        """`version` changes when the files do."""
        self._row_bytes, self._cache, self._version = row_bytes, cache, version
        self._block_rows = max(1, _BLOCK_BYTES // row_bytes)
        # Far fewer than the cache holds, so that a block which counts as busy is still there when it is next needed.
        self._most_counted = max(1, min(_MOST_COUNTED_BLOCKS, cache.max_bytes // (4 * _BLOCK_BYTES)))
        self._requests: OrderedDict[_Block, int] = OrderedDict()

    def read(self, rows: Sequence[Row]) -> list[bytes]:
        """A row past the end of its file comes back short."""
        by_block = itertools.groupby(sorted(set(rows)), self._block_of)
        visits = [self._plan(block, [row.number for row in own]) for block, own in by_block]
        threads = min(len(visits), threads_for(rows[0].file)) if rows else 1
        found: dict[Row, tuple[bytes, int]] = {}
        size = self._row_bytes
        for visit, parts in zip(visits, map_in_threads(self._read_runs, visits, threads), strict=True):
            for run, part in zip(visit.runs, parts, strict=True):
                found |= {Row(visit.block.file, number): (part, size * place) for place, number in enumerate(run)}
        return [part[start : start + size] for part, start in map(found.__getitem__, rows)]

    def _block_of(self, row: Row) -> _Block:
        first = row.number - row.number % self._block_rows
        return _Block(row.file, range(first, first + self._block_rows))

    def _plan(self, block: _Block, ascending: list[int]) -> _Visit:
        if not is_url(block.file):
            return _Visit(block, _runs(ascending, gap=0), wants_copy=False)
        runs = _runs(ascending, gap=_BRIDGED_BYTES // self._row_bytes)
        requests = self._requests.pop(block, 0) + len(runs)
        if requests < _REQUESTS_WORTH_A_BLOCK:
            self._requests[block] = requests
            if len(self._requests) > self._most_counted:
                self._requests.popitem(last=False)
        return _Visit(block, runs, wants_copy=requests >= _REQUESTS_WORTH_A_BLOCK)

    def _read_runs(self, visit: _Visit) -> list[bytes]:
        file, rows = visit.block
        ranges = [(run.start * self._row_bytes, run.stop * self._row_bytes) for run in visit.runs]
        if is_url(file):
            first, end = rows.start * self._row_bytes, rows.stop * self._row_bytes
            name, chunks = f"{name_for(file, self._version, first, end)}.rows", Url(file).service.chunks
            copy = self._cache.open(name)
            if not copy and visit.wants_copy:
                with suppress(NoRoomError):
                    copy = self._cache.fetch(name, end - first, partial(chunks, file, first, end))
            if copy:
                with copy:
                    return read_open_ranges(copy.fileno(), [(start - first, stop - first) for start, stop in ranges])
        return read_ranges(file, ranges)


def _runs(ascending: list[int], gap: int) -> list[range]:
    """Numbers with at most `gap` others between them share a run."""
    runs: list[range] = []
    for number in ascending:
        first = runs.pop().start if runs and number - runs[-1].stop <= gap else number
        runs.append(range(first, number + 1))
    return runs
