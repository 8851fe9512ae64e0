"""A shard's index: each sample's byte range, its uid, and which members it has.

The file is `MAGIC`, the length of a JSON header (4 bytes), the header, then one `ENTRY` for each sample.
"""

import contextlib
import hashlib
import json
import os
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from clipmill.errors import ClipmillError
from clipmill.shards.layouts import Layout
from clipmill.shards.tar import BLOCK, DamagedTarError, group_samples, read_members, reader_of
from clipmill.storage.files import publish, read_ranges, status_of, user_cache
from clipmill.storage.service import Status
from clipmill.storage.urls import Place, Url, place_of

MAGIC = b"clipmill-index-1\n"
ENTRY = np.dtype([("start", "<u8"), ("end", "<u8"), ("layout", "<u4"), ("uid", "S16"), ("has_uid", "?")])
FOLDER_NAME = ".clipmill-index"
MAX_MEMBER_BYTES = 512 << 20
_MAX_JSON_BYTES = 1 << 24
_RARE = 1024
_USUAL_HEADER_BYTES = 1024
_PAGE_BYTES = 4096
_READ_WHOLE_BYTES = 40_000  # a request costs more than the rest of so small an index
_CACHED_PAGES = 2048
_UID_FIELD = re.compile(rb'"uid"(?<!\\"uid"): ?"([0-9a-fA-F]{32})"')
_PACK_ENTRY = struct.Struct("<QQI16s?").pack

# The extensions, the blank ones, and the sample's key if it is too large: such a sample is then known by name.
_LayoutKey = tuple[tuple[str, ...], tuple[str, ...], str | None]


@dataclass(frozen=True, slots=True)
class ShardSummary:
    size: int
    modified_ns: int
    digest: str  # of names, sizes and each member's first block, so a moved or copied shard keeps it
    layouts: Sequence[Layout]
    damage: str | None  # why reading stopped early
    version: str = ""  # a remote shard's, if it was indexed where it is

    @property
    def count(self) -> int:
        return sum(layout.count for layout in self.layouts)


@dataclass(frozen=True, slots=True)
class ShardIndex:
    """A stored index. Entries are read when asked for, so nothing holds memory per sample."""

    path: Place
    summary: ShardSummary
    entries_start: int
    rare_places: dict[str, list[int]]  # by the number of a layout that few samples have

    def entries(self) -> NDArray[np.void]:
        return np.frombuffer(self.path.read_bytes(), ENTRY, offset=self.entries_start)

    def places_of(self, layouts: list[int]) -> list[int]:
        """The positions of the samples that have those layouts, in order."""
        if all(str(number) in self.rare_places for number in layouts):
            return sorted(place for number in layouts for place in self.rare_places[str(number)])
        return np.flatnonzero(np.isin(self.entries()["layout"], layouts)).tolist()

    def byte_ranges(self, runs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Where in the shard each run (first, last + 1) of samples is."""
        start, size = self.entries_start, ENTRY.itemsize
        spans = [(start + first * size, start + stop * size) for first, stop in runs]
        if isinstance(self.path, Url):
            parts = [self._from_pages(*span) for span in spans]
        else:
            parts = read_ranges(self.path, spans)
        return [(int.from_bytes(part[:8], "little"), int.from_bytes(part[-size:][8:16], "little")) for part in parts]

    def _from_pages(self, start: int, end: int) -> bytes:
        whole, contents = self.summary.count * ENTRY.itemsize, (self.summary.digest, self.entries_start)
        size = whole if whole <= _READ_WHOLE_BYTES else _PAGE_BYTES
        first = start - (start - self.entries_start) % size
        pages = b"".join(_page(self.path, contents, place, size) for place in range(first, end, size))
        return pages[start - first : end - first]


@lru_cache(maxsize=_CACHED_PAGES)
def _page(path: Place, _contents: tuple[str, int], start: int, size: int) -> bytes:
    return read_ranges(path, [(start, start + size)])[0]


class IndexBuilder:
    """Takes a shard's samples in order, from whoever reads or writes it."""

    def __init__(self) -> None:
        self._entries = bytearray()
        self._layouts: dict[_LayoutKey, tuple[int, str]] = {}  # the number and the first key of each
        self._digest = xxhash.xxh3_128()

    def add(self, key: str, start: int, end: int, members: Sequence[tuple[str, int, bytes]]) -> None:
        """Each member is its extension, its size and its data: at least the first block, and all of a JSON."""
        extensions, blank, uid, too_large = [], [], None, False
        for extension, size, data in members:
            extensions.append(extension)
            self._digest.update(f"{key}.{extension} {size} ".encode(errors="replace") + data[:BLOCK])
            too_large |= size > MAX_MEMBER_BYTES
            if size <= BLOCK and not data.strip():
                blank.append(extension)
            elif extension == "json":
                uid = uid_in(data)
        layout = tuple(sorted(extensions)), tuple(sorted(blank)), key if too_large else None
        number, _ = self._layouts.setdefault(layout, (len(self._layouts), key))
        self._entries += _PACK_ENTRY(start, end, number, uid or b"", uid is not None)

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    @property
    def layouts(self) -> list[Layout]:
        counts = np.bincount(np.frombuffer(self._entries, ENTRY)["layout"]).tolist()
        return [
            Layout(extensions, blank, counts[number], key, bool(too_large))
            for (extensions, blank, too_large), (number, key) in self._layouts.items()
        ]

    def encode(self, size: int, modified_ns: int | None, damage: str | None = None, version: str = "") -> bytes:
        """Without `modified_ns`, the index file's own time stands for it, so that its bytes are reproducible."""
        layouts, numbers = self.layouts, np.frombuffer(self._entries, ENTRY)["layout"]
        most = min(_RARE, len(numbers) // 2)
        rare = {n: np.flatnonzero(numbers == n).tolist() for n, layout in enumerate(layouts) if layout.count <= most}
        fields = {"size": size, "modified_ns": modified_ns, "version": version, "digest": self.digest, "damage": damage}
        header = json.dumps(fields | {"layouts": list(map(asdict, layouts)), "rare": rare}).encode()
        return MAGIC + struct.pack("<I", len(header)) + header + self._entries


def uid_in(data: bytes) -> bytes | None:
    """The `uid` of a JSON member, if that is 32 hexadecimal digits."""
    # Parsing would take much of the time to index. With no inner object before it, a match is the top-level field.
    if (match := _UID_FIELD.search(data)) and data.count(b"{", 0, match.start()) == 1:
        return bytes.fromhex(match[1].decode())
    try:
        uid = bytes.fromhex(json.loads(data)["uid"]) if b'"uid"' in data else b""
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return uid if len(uid) == 16 else None


def scan_shard(shard: str) -> bytes:
    """The contents of its index file."""
    status = status_of(shard)
    with place_of(shard).open("rb") as file:
        return scan_file(file, status)


def scan_file(file: BinaryIO, status: Status) -> bytes:
    builder, damage, read = IndexBuilder(), None, reader_of(file)
    try:
        for sample in group_samples(read_members(read, status.size) if status.size else ()):
            members = [
                (extension, size, read(start, min(size, _MAX_JSON_BYTES if extension == "json" else BLOCK)))
                for _, extension, _, start, size in sample
            ]
            builder.add(sample[0].key, sample[0].header_start, sample[-1].end, members)
    except DamagedTarError as error:
        damage = str(error)
    return builder.encode(status.size, status.modified_ns, damage, status.version)


def parse_index(contents: bytes) -> tuple[ShardSummary, NDArray[np.void]]:
    """Of what a scan gave."""
    entries_start = len(MAGIC) + 4 + struct.unpack_from("<I", contents, len(MAGIC))[0]
    header = json.loads(contents[len(MAGIC) + 4 : entries_start])
    del header["rare"]
    layouts = tuple(map(Layout.from_json, header.pop("layouts")))
    return ShardSummary(layouts=layouts, **header), np.frombuffer(contents, ENTRY, offset=entries_start)


def store_beside(shard: Place, size: int, builder: IndexBuilder) -> None:
    """For a shard that has just been written."""
    path = _index_paths(str(shard), None)[0]
    path.parent.mkdir(exist_ok=True)
    with publish(path) as file:
        file.write(builder.encode(size, None))
    if isinstance(path, Path):
        os.utime(path, ns=(status_of(shard).modified_ns,) * 2)


def stored_indexes(shard: str, cache: str | None) -> Iterator[ShardIndex]:
    return filter(None, map(read_index, _index_paths(shard, cache)))


def private_indexes(shard: str, cache: str | None) -> Iterator[ShardIndex]:
    """Those in a cache on this machine, which other nodes may not see."""
    return filter(None, map(read_index, filter(is_private, _index_paths(shard, cache))))


def is_private(index: Place) -> bool:
    return isinstance(index, Path) and index.parent.name != FOLDER_NAME


def store_private_index(shard: str, cache: str | None, contents: bytes) -> None:
    _store(shard, list(filter(is_private, _index_paths(shard, cache))), contents)


def cached_index(shard: str, cache: str | None, status: Status) -> ShardIndex | None:
    """The stored index, if there is a sound one and the shard has not changed since."""

    def is_current(index: ShardIndex) -> bool:
        if not status.version:
            return index.summary.modified_ns == status.modified_ns
        if index.summary.version:
            return index.summary.version == status.version
        return status.modified_ns <= status_of(index.path).modified_ns  # it was written or uploaded with its shard

    for index in stored_indexes(shard, cache):
        if index.summary.size == status.size and is_current(index):
            return replace(index, summary=replace(index.summary, modified_ns=status.modified_ns))
    return None


def build_index(shard: str, cache: str | None) -> ShardIndex:
    paths = _index_paths(shard, cache)
    return _store(shard, paths[:1] if cache else paths, scan_shard(shard))


def _store(shard: str, paths: Sequence[Place], contents: bytes) -> ShardIndex:
    failure = ""
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with publish(path) as file:
                file.write(contents)
            if index := read_index(path):
                return index
        except OSError as error:
            failure = f"{path.parent}: {error.strerror}"
    raise ClipmillError(f"Cannot store the index of {shard} in {failure}. Give --index-cache a writable folder.")


def read_index(path: Place) -> ShardIndex | None:
    """None for a bad one too: an index is only a cache, and is built again."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, struct.error):
        [data] = read_ranges(path, [(0, _USUAL_HEADER_BYTES)])
        if not data.startswith(MAGIC):
            return None
        entries_start = len(MAGIC) + 4 + struct.unpack_from("<I", data, len(MAGIC))[0]
        if entries_start > len(data):
            data += read_ranges(path, [(len(data), entries_start)])[0]
        header = json.loads(data[len(MAGIC) + 4 : entries_start])
        status = status_of(path) if isinstance(path, Path) else None  # an object is always whole
        if header["modified_ns"] is None:
            header["modified_ns"] = status.modified_ns if status else 0
        layouts, rare = tuple(map(Layout.from_json, header.pop("layouts"))), header.pop("rare", {})
        summary = ShardSummary(layouts=layouts, **header)
        if not status or status.size == entries_start + summary.count * ENTRY.itemsize:
            return ShardIndex(path, summary, entries_start, rare)
    return None


def cache_folder(cache: str | None) -> Place:
    return place_of(cache or user_cache() / "index")


def _index_paths(shard: str, cache: str | None) -> list[Place]:
    """Where the index may be, best first: beside the shard, or in the user's cache if that is read-only."""
    place = place_of(shard) if "://" in shard else Path(os.path.abspath(shard))
    name, _, query = place.name.partition("?") if shard.startswith("http") else (place.name, "", "")
    # A signed URL's query changes, but elsewhere it may be what names the shard.
    if query and not name.endswith(".tar"):
        name += f"-{xxhash.xxh3_64_hexdigest(query.encode())}"
    beside = place.parent / FOLDER_NAME / f"{name}.idx"
    elsewhere = cache_folder(cache) / hashlib.sha256(os.fsencode(str(place.parent))).hexdigest()[:16] / f"{name}.idx"
    return [elsewhere, beside] if cache or shard.startswith("http") else [beside, elsewhere]
