"""Shards that are read whole: each is fetched once into the node's cache, and indexed there."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import ClipmillError, InputError
from clipmill.parallel import map_in_threads
from clipmill.shards.index import ShardSummary, cached_index, parse_index, scan_file, scan_shard
from clipmill.shards.patterns import PIPE
from clipmill.shards.unpack import is_compressed, plain_chunks
from clipmill.storage.disk import read_open_ranges
from clipmill.storage.files import read_ranges, status_of
from clipmill.storage.node_cache import NodeCache, NoRoomError, in_background, name_for
from clipmill.storage.service import REQUESTS_IN_FLIGHT, ChangedError, Status
from clipmill.storage.urls import is_url
from clipmill.terminal import log

# Of each shard's file. `version` is a hash, and the size is `NO_FILE` where there is none to ask.
FILE = np.dtype([("size", "i8"), ("modified_ns", "i8"), ("version", "u8")])
NO_FILE = -1
_INDEXES_IN_MEMORY = 512
_ROUNDS_IN_USE = 32
_CURE = "Give --shard-cache a folder with more free space, or raise --shard-cache-gb"


class ShardContents(NamedTuple):
    summary: ShardSummary
    entries: NDArray[np.void]


class WholeShards:
    """Shards by number. Plain local tars are read where they are."""

    def __init__(self, names: Sequence[str], files: NDArray[np.void], cache: NodeCache, indexes: str | None) -> None:
        self.names = names
        self.files = files
        self.cache = cache
        self.index_cache = indexes
        self._contents: OrderedDict[int, ShardContents] = OrderedDict()
        self._copy_names: dict[int, str | None] = {}
        self._round = 0
        self._last_wanted: dict[int, int] = {}
        self._in_use: set[int] = set()
        self._has_warned = False

    def identity(self, shard: int) -> str:
        """Changes when the shard does."""
        return name_for(self.names[shard], self.files[shard].tolist())

    def forget(self, shard: int) -> None:
        """The next launch fetches it anew."""
        for ending in ("tar", "idx"):
            self.cache.remove(f"{self.identity(shard)}.{ending}")

    def prefetch(self, shards: Sequence[int]) -> None:
        """Call this once for each batch. A shard that is evicted while in use is not fetched over and over."""
        self._round += 1
        self._last_wanted = {s: last for s, last in self._last_wanted.items() if self._round - last < _ROUNDS_IN_USE}
        self._in_use &= self._last_wanted.keys()
        for shard in shards:
            if shard not in self._last_wanted:
                in_background(partial(self._fetch_ahead, shard))
            elif name := self._copy_name(shard):
                self.cache.touch(name)
            self._last_wanted[shard] = self._round

    def open(self, shards: Sequence[int]) -> list[ShardContents]:
        """Those that are not here yet are fetched side by side."""
        new = [shard for shard in shards if shard not in self._contents]
        self._contents.update(
            zip(new, map_in_threads(self.contents, new, min(len(new), REQUESTS_IN_FLIGHT)), strict=True)
        )
        for shard in shards:
            self._contents.move_to_end(shard)
            self._last_wanted[shard] = self._round
        while len(self._contents) > max(_INDEXES_IN_MEMORY, len(shards)):
            self._contents.popitem(last=False)
        return [self._contents[shard] for shard in shards]

    def contents(self, shard: int) -> ShardContents:
        with self._explained(shard):
            if not self._copy_name(shard) and (stored := self.stored_contents(shard)):
                return stored
            name = f"{self.identity(shard)}.idx"
            if file := self.cache.open(name):
                with file:
                    return ShardContents(*parse_index(file.read()))
            with self._copy(shard) or contextlib.nullcontext() as copy:
                scans: list[bytes] = []

                def scan() -> list[bytes]:
                    scans.append(self._scan(shard, copy))
                    return scans[-1:]

                with contextlib.suppress(NoRoomError), self.cache.fetch(name, 0, scan) as file:
                    return ShardContents(*parse_index(file.read()))
                return ShardContents(*parse_index((scans or scan())[0]))

    def stored_contents(self, shard: int) -> ShardContents | None:
        """By the index that the indexed order would use."""
        name = self.names[shard]
        index = None if name.startswith(PIPE) else cached_index(name, self.index_cache, status_of(name))
        return ShardContents(index.summary, index.entries()) if index else None

    def read_ranges(self, shard: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        path = self.names[shard]
        with self._explained(shard):
            if not (name := self._copy_name(shard)):
                if status_of(path) != self._status(shard):
                    raise ChangedError(f"{path} has changed while it was in use. Restore it to continue this job.")
                return read_ranges(path, ranges)
            file = self.cache.open(name)
            if not file and shard in self._in_use and not self.cache.is_coming(name):
                self._warn("shards are evicted from it while they are still in use")
                with contextlib.suppress(InputError):  # the server has no ranges
                    if self._allows_ranges(shard):
                        return read_ranges(path, ranges, self._status(shard))
            self._in_use.add(shard)
            if not (file := file or self._copy(shard)):
                return read_ranges(path, ranges, self._status(shard))
            with file:
                return read_open_ranges(file.fileno(), ranges)

    def _copy(self, shard: int) -> BinaryIO | None:
        """None if the shard is to be read where it is."""
        if not (name := self._copy_name(shard)):
            return None
        try:
            return self.cache.fetch(name, max(0, self._status(shard).size), partial(self._chunks, shard))
        except NoRoomError as error:
            if not self._allows_ranges(shard):
                raise ClipmillError(
                    f"Cannot keep {self.names[shard]} in {self.cache.folder}: {error}. {_CURE}."
                ) from None
            self._warn(str(error))
            return None

    def _fetch_ahead(self, shard: int) -> None:
        name, copy = self._copy_name(shard), None
        if name:
            copy = self.cache.fetch_unless_begun(name, max(0, self._status(shard).size), partial(self._chunks, shard))
        with copy or contextlib.nullcontext():
            is_ours = copy if name else not cached_index(self.names[shard], self.index_cache, self._status(shard))
            if is_ours:
                self.cache.fill(f"{self.identity(shard)}.idx", 0, lambda: [self._scan(shard, copy)])

    def _scan(self, shard: int, copy: BinaryIO | None) -> bytes:
        return scan_file(copy, Status(os.fstat(copy.fileno()).st_size, 0)) if copy else scan_shard(self.names[shard])

    def _chunks(self, shard: int) -> Iterator[bytes]:
        return plain_chunks(self.names[shard], self._status(shard))

    def _status(self, shard: int) -> Status:
        return Status(*self.files[shard].tolist()[:2])

    def _copy_name(self, shard: int) -> str | None:
        if shard not in self._copy_names:
            if len(self._copy_names) > 8 * _INDEXES_IN_MEMORY:
                self._copy_names = {}
            path = self.names[shard]
            with self._explained(shard):
                stays = not (is_url(path) or path.startswith(PIPE) or is_compressed(read_ranges(path, [(0, 8)])[0]))
            return self._copy_names.setdefault(shard, None if stays else f"{self.identity(shard)}.tar")
        return self._copy_names.get(shard, f"{self.identity(shard)}.tar")

    def _allows_ranges(self, shard: int) -> bool:
        path = self.names[shard]
        if not is_url(path):
            return False
        if known := self._contents.get(shard):
            return known.summary.size == self._status(shard).size
        with contextlib.suppress(InputError):  # the server has no ranges
            return not is_compressed(read_ranges(path, [(0, 8)])[0])
        return False

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"Data is read without the cache {self.cache.folder}, which is slow: {reason}. {_CURE}.")

    @contextlib.contextmanager
    def _explained(self, shard: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cure = "Run the same command again when it is available."
            raise ClipmillError(f"Cannot read {self.names[shard]}: {error.strerror}. {cure}") from None
