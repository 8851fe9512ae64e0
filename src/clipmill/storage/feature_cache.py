"""Values of one size under their keys, in files that all processes of a node share.

A file is a hash table of offsets, and then the entries in the order of their arrival. Readers take no lock: each entry
has a checksum over its key and its value, so one that is torn, lost or another key's reads as absent.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from clipmill.storage.node_cache import DEFAULT_GB, NodeFolder, NoRoomError

KEY_BYTES = _CHECKSUM_BYTES = 16
_FOLDER_NAME = "clipmill-features-1"
_SLOT = np.dtype([("tag", "<u8"), ("offset", "<u8")])
_BUCKET_SLOTS = 32
_BUCKET_BYTES = _BUCKET_SLOTS * _SLOT.itemsize
_LOCK_SECONDS = 5  # its holder may be a job that somebody has paused


class FeatureCache:
    """A full cache keeps what it has, which serves repeated passes best. Only the files of ended runs make room."""

    def __init__(self, folder: str | None, gigabytes: float | None) -> None:
        self.folder = NodeFolder(folder, _FOLDER_NAME, "--feature-cache")
        self.max_bytes = int((gigabytes or DEFAULT_GB) * 1e9)
        self._began = time.time()
        self._own: set[str] = set()

    def table(self, name: str, value_bytes: int, most_keys: int, max_bytes: int) -> "FeatureTable":
        entries = min(most_keys, self.max_bytes // (value_bytes + _CHECKSUM_BYTES))
        buckets = 1 << (2 * entries // _BUCKET_SLOTS).bit_length()
        self._own.add(name := f"{name}-{buckets}")
        return FeatureTable(self, self.folder.path / name, value_bytes, buckets, max_bytes)

    def capacity(self) -> int:
        """The bound, or half of the room that the disk has for it. The checkpoints may need the rest."""
        self.folder.create()
        used = sum(status.st_size for status in self._files().values())
        return min(self.max_bytes, (used + shutil.disk_usage(self.folder.path).free) // 2)

    def trim(self) -> None:
        """To a bound that has been lowered."""
        with self.locked():
            self.make_room(0, spare_own=False)

    def make_room(self, wanted: int, *, spare_own: bool = True) -> int:
        """Under the lock. Returns the bytes that may be added."""
        files = self._files()
        room = self.capacity() - sum(status.st_size for status in files.values())
        for path in sorted(files, key=lambda path: (path.name in self._own, files[path].st_mtime)):
            is_spared = spare_own if path.name in self._own else files[path].st_mtime >= self._began
            if room < wanted and not is_spared:
                path.unlink(missing_ok=True)
                room += files[path].st_size
        return room

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.create()
        deadline = time.monotonic() + _LOCK_SECONDS
        with open(self.folder.path / ".lock", "ab") as file:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise NoRoomError("another process holds its lock")
                time.sleep(0.002)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if a worker was forked meanwhile

    def _files(self) -> dict[Path, os.stat_result]:
        files = {}
        for path in self.folder.path.glob("[!.]*"):
            with suppress(FileNotFoundError):
                files[path] = path.stat()
        return files


@dataclass(frozen=True)
class FeatureTable:
    """Each call opens the file anew, so it may be deleted at any time."""

    cache: FeatureCache
    path: Path
    value_bytes: int
    buckets: int
    max_bytes: int

    def read(self, keys: Iterable[bytes]) -> dict[bytes, memoryview]:
        """Those that are there. It never fails."""
        found = {}
        with suppress(OSError), self._opened(os.O_RDONLY) as file:
            for key in keys:
                if value := self._value(file, key):
                    found[key] = value
            os.utime(file)  # which tells other runs that it is in use
        return found

    def write(self, entries: Mapping[bytes, memoryview]) -> None:
        """As many as fit. Raises `NoRoomError` for the rest, or `OSError`."""
        stride = _CHECKSUM_BYTES + self.value_bytes
        with self.cache.locked(), self._opened(os.O_RDWR | os.O_CREAT) as file:
            new = [key for key in entries if not self._value(file, key)]
            size = os.fstat(file).st_size
            end = max(size, self.buckets * _BUCKET_BYTES)
            wanted = min(end + len(new) * stride, self.max_bytes) - size
            limit = size + min(wanted, self.cache.make_room(wanted))
            for key in new:
                if end + stride > limit:
                    raise NoRoomError("it is full")
                os.pwritev(file, [_checksum(key, entries[key]), entries[key]], end)
                self._point(file, key, end)
                end += stride

    def _value(self, file: int, key: bytes) -> memoryview | None:
        _, tag, slots = self._bucket(file, key)
        for offset in slots["offset"][slots["tag"] == tag].tolist():
            with suppress(OSError, OverflowError):  # the offset is damaged
                entry = memoryview(os.pread(file, _CHECKSUM_BYTES + self.value_bytes, offset))
                if entry[:_CHECKSUM_BYTES] == _checksum(key, entry[_CHECKSUM_BYTES:]):
                    return entry[_CHECKSUM_BYTES:]
        return None

    def _point(self, file: int, key: bytes, offset: int) -> None:
        """In the key's own slot, or else in an empty one, or else in another key's."""
        start, tag, slots = self._bucket(file, key)
        choices = [*np.flatnonzero(slots["tag"] == tag), *np.flatnonzero(slots["offset"] == 0), tag % _BUCKET_SLOTS]
        os.pwrite(file, np.array((tag, offset), _SLOT).tobytes(), start + int(choices[0]) * _SLOT.itemsize)

    def _bucket(self, file: int, key: bytes) -> tuple[int, int, np.ndarray]:
        """Where it starts, the key's tag, and its slots."""
        start = int.from_bytes(key[:8], "little") % self.buckets * _BUCKET_BYTES
        slots = np.frombuffer(os.pread(file, _BUCKET_BYTES, start).ljust(_BUCKET_BYTES, b"\0"), _SLOT)
        return start, int.from_bytes(key[8:], "little"), slots

    @contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        file = os.open(self.path, flags, 0o666)
        try:
            yield file
        finally:
            os.close(file)


def _checksum(key: bytes, value: memoryview) -> bytes:
    digest = xxhash.xxh3_128(key)
    digest.update(value)
    return digest.digest()
