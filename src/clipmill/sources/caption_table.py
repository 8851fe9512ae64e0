"""Captions by uid. A table is sorted once into a file in the cache, which all workers of a node map.

The file has the captions, then an entry for each in the order of the uids, then `_END`.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from clipmill.errors import ClipmillError, InputError, Problem, listing
from clipmill.shards.index import cache_folder
from clipmill.shards.subsets import chunks, concatenate_on_disk
from clipmill.sources.caption_rows import caption_rows, table_files
from clipmill.sources.captions import with_new_captions
from clipmill.sources.exchange import share_file
from clipmill.sources.records import Record, Team
from clipmill.sources.uids import sample_uid
from clipmill.storage.files import publish, statuses_of
from clipmill.storage.urls import Place, is_url
from clipmill.terminal import log, track

_ENTRY = struct.Struct(">16sQI")  # a uid, and its caption's start and size
_AS_BYTES = np.dtype(f"S{_ENTRY.size}")  # which sort by uid
_END = struct.Struct(">Q16s")  # the number of captions, and their digest
_ENTRIES_AT_ONCE = 1 << 16
_MOST_BAD_ROWS = 0.05


@dataclass(frozen=True)
class CaptionTable:
    path: Path

    @classmethod
    def open(cls, name: str, column: str | None, cache: str | None, team: Team) -> Self:
        """Every rank calls this. The main one reads the table, unless an earlier launch has."""
        folder = Path(str(cache_folder(None if is_url(cache) else cache)))

        def sort_once() -> str:
            files = table_files(name)
            names = list(map(str, files))
            version = xxhash.xxh3_128_hexdigest(ascii([column, names, statuses_of(names)]).encode())
            if not (path := folder / f"captions-1-{version}").exists():
                try:
                    _write(path, name, files, column)
                except OSError as error:
                    raise ClipmillError(
                        f"Cannot sort {name} into {folder}: {error}. It needs a writable --index-cache with room."
                    ) from None
            return path.name

        path = folder / team.on_main(sort_once)
        share_file(path, team)
        return cls(path)

    @property
    def digest(self) -> str:
        """Follows the uids and their captions, but not their order or the table's format."""
        return _mapped(self.path)[0][-16:].tobytes().hex()

    def captions_of(self, uid: bytes) -> list[str]:
        stored, entries = _mapped(self.path)
        first, end = entries.searchsorted(np.array([uid, uid.ljust(_ENTRY.size, b"\xff")], _AS_BYTES)).tolist()
        found = _ENTRY.iter_unpack(entries[first:end].tobytes())
        return sorted(stored[start : start + size].tobytes().decode() for _, start, size in found)


@dataclass(frozen=True)
class CaptionJoin:
    table: CaptionTable
    probability: float

    def __call__(self, record: Record) -> Record:
        return with_new_captions(record, self.table.captions_of(sample_uid(record.key, record.members, record.image)))

    @property
    def fingerprint(self) -> str:
        return f"{self.table.digest} {self.probability!r}"


@lru_cache(maxsize=64)
def _mapped(path: Path) -> tuple[NDArray[np.uint8], NDArray[np.bytes_]]:
    stored = np.asarray(np.memmap(path, np.uint8, "r"))
    count, _ = _END.unpack(stored[-_END.size :].tobytes())
    return stored, stored[-_END.size - count * _ENTRY.size : -_END.size].view(_AS_BYTES)


def _write(path: Path, name: str, files: Sequence[Place], column: str | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    examples: list[Problem] = []
    rows = bad_rows = digest = 0

    def write_captions() -> Iterator[NDArray[np.bytes_]]:
        nonlocal rows, bad_rows, digest
        waiting, start = bytearray(), 0
        for row in track((row for each in files for row in caption_rows(each, column)), "reading new captions", None):
            rows += 1
            if isinstance(row, Problem):
                bad_rows += 1
                examples.extend([row][: 3 - len(examples)])
                continue
            uid, captions = row
            for text in map(str.encode, captions):
                waiting += _ENTRY.pack(uid, start, len(text))
                start += file.write(text)
                digest += xxhash.xxh3_128_intdigest(uid + text)
            if len(waiting) >= _ENTRIES_AT_ONCE * _ENTRY.size:
                yield np.frombuffer(waiting, _AS_BYTES)
                waiting = bytearray()
        yield np.frombuffer(waiting, _AS_BYTES)

    with publish(path) as file:
        entries = concatenate_on_disk(write_captions(), _AS_BYTES, path.parent)
        if bad_rows:
            message = f"{bad_rows:,} of {rows:,} rows of {name} are unusable:{listing(examples)}"
            if bad_rows > _MOST_BAD_ROWS * rows:
                raise InputError(f"{message}\nCorrect or remove them.")
            log.warning(message)
        if not len(entries):
            raise InputError(f"The caption table {name} has no captions.")
        entries.sort()
        file.writelines(chunk.tobytes() for chunk in chunks(entries))
        file.write(_END.pack(len(entries), (digest % 2**128).to_bytes(16)))
