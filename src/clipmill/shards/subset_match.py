"""Which samples of each shard a subset wants, in about a bit for each sample of the pool.

The file has each shard's copies, compressed, then one `ROW` for each shard, then `_END`.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from clipmill.parallel import map_in_order, map_in_threads, usable_cores
from clipmill.shards.subsets import Lookup, SubsetMatcher
from clipmill.storage.files import publish, read_ranges
from clipmill.storage.service import REQUESTS_IN_FLIGHT
from clipmill.terminal import track

ROW = np.dtype([("end", "<u8"), ("kept", "<i8"), ("digest", "<u8")])
_END = struct.Struct("<QQ")  # the shards, and the uids that none has
_SHARDS_A_TASK = 64
_SHARDS_WORTH_PROCESSES = 256

# A shard's entries as they are listed, and with any stable uids filled in.
EntriesOf = Callable[[int], tuple[NDArray[np.void], NDArray[np.void]]]


class SubsetMatch:
    def __init__(self, path: Path) -> None:
        self._path = path
        end = path.stat().st_size - _END.size
        shards, self.missing = _END.unpack(read_ranges(path, [(end, end + _END.size)])[0])
        self.rows = np.frombuffer(read_ranges(path, [(end - shards * ROW.itemsize, end)])[0], ROW)

    def copies(self, shard: int) -> NDArray[np.int64]:
        """How often each of the samples that were matched is wanted."""
        [stored] = read_ranges(
            self._path, [(int(self.rows["end"][shard - 1]) if shard else 0, int(self.rows["end"][shard]))]
        )
        return np.frombuffer(zlib.decompress(stored[1:]), f"<u{stored[0]}").astype(np.int64)

    def places(self, shard: int) -> NDArray[np.uint32]:
        """For each kept sample, its place among those that were matched."""
        return _places(self, shard)


@lru_cache(maxsize=512)
def _places(match: SubsetMatch, shard: int) -> NDArray[np.uint32]:
    copies = match.copies(shard)
    return np.repeat(np.arange(len(copies), dtype=np.uint32), copies)


def uid_digest(entries: NDArray[np.void]) -> int:
    return xxhash.xxh3_64_intdigest(entries["uid"].tobytes())


def write_match(path: Path, missing: Path, subset: str, shards: int, entries_of: EntriesOf) -> None:
    """Processes read the uids and look them up. Only deciding which of two equal uids counts is done in order."""
    matcher = SubsetMatcher(subset, path.parent)

    def look_up(shard: int) -> tuple[Lookup, int]:
        listed, to_match = entries_of(shard)
        return matcher.look_up(to_match), uid_digest(listed)

    def look_up_many(first: int) -> list[tuple[Lookup, int]]:
        return list(map_in_threads(look_up, range(first, min(shards, first + _SHARDS_A_TASK)), REQUESTS_IN_FLIGHT))

    def lookups() -> Iterator[tuple[Lookup, int]]:
        processes = min(32, usable_cores()) if shards >= _SHARDS_WORTH_PROCESSES else 1
        for found in map_in_order(look_up_many, range(0, shards, _SHARDS_A_TASK), processes):
            yield from found

    rows = np.zeros(shards, ROW)
    with publish(path) as file:
        for shard, (lookup, digest) in enumerate(track(lookups(), "matching uids in shards", shards)):
            copies = matcher.claim(lookup)
            width = 1 if copies.max(initial=0) < 256 else 8
            file.write(bytes([width]) + zlib.compress(copies.astype(f"<u{width}").tobytes(), 3))
            rows[shard] = file.tell(), copies.sum(), digest
        file.write(rows.tobytes() + _END.pack(shards, matcher.write_missing(missing)))
