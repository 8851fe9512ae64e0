"""A folder of bounded size that all processes of a node share, also those of different jobs.

A file is written under a lock as `NAME.part`, which has its full length from the start, and is then renamed. The
locks are the kernel's, so a killed process holds none. The lock file also keeps the bytes in use, never too few.
"""

import contextlib
import errno
import fcntl
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from clipmill.errors import InputError
from clipmill.liveness import note_progress
from clipmill.storage.service import retry_seconds

DEFAULT_GB = 50
_FOLDER_NAME = "clipmill-shards-1"
_PART = ".part"
_LEDGER = 0  # the byte of the lock file that guards the count
_KEPT_FREE_BYTES = 1 << 30  # for checkpoints and logs on the same disk
_ATTEMPTS_WHILE_CROWDED = 200
_BACKGROUND_THREADS = 6

Chunks = Callable[[], Iterable[bytes]]


class NoRoomError(Exception):
    """The file cannot be kept; the message says why."""


class _CrowdedError(NoRoomError):
    """Unfinished files take the room."""


class NodeFolder:
    """A cache's folder: inside the `given` one, or `$XDG_CACHE_HOME`, or the user's own in the temporary folder."""

    def __init__(self, given: str | None, name: str, flag: str) -> None:
        if given and "://" in given:
            raise InputError(f"{flag} {given} is not on this machine. Give a folder on a local disk.")
        self._is_default = not (given or os.environ.get("XDG_CACHE_HOME"))
        default = os.environ.get("XDG_CACHE_HOME") or Path(tempfile.gettempdir(), f"clipmill-{os.getuid()}")
        self.path = Path(given or default, name)

    def create(self) -> None:
        if self._is_default:  # others can write to the temporary folder too
            self.path.parent.mkdir(0o700, exist_ok=True)
            if self.path.parent.lstat().st_uid != os.getuid():
                raise NoRoomError("it belongs to another user")
        self.path.mkdir(parents=True, exist_ok=True)


class NodeCache:
    """When it is full, the files that were used longest ago go first."""

    def __init__(self, folder: str | None, gigabytes: float | None) -> None:
        self._home = NodeFolder(folder, _FOLDER_NAME, "--shard-cache")
        self.folder = self._home.path
        self.max_bytes = int((gigabytes or DEFAULT_GB) * 1e9)

    def open(self, name: str) -> BinaryIO | None:
        """The file stays readable even if it is evicted meanwhile."""
        try:
            file = open(f"{self.folder}/{name}", "rb")  # noqa: SIM115
        except OSError:
            return None
        self.touch(name)
        return file

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(f"{self.folder}/{name}")

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(f"{self.folder}/{name}")

    def is_coming(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/{name}{_PART}")

    def fetch(self, name: str, size: int, chunks: Chunks) -> BinaryIO:
        """The file, which only one process of the node writes. It may turn out larger or smaller than `size`."""
        for _ in range(_ATTEMPTS_WHILE_CROWDED):
            follow = _follower_of(f"{self.folder}/{name}{_PART}")
            with contextlib.suppress(_CrowdedError), self._locks().held(_byte_of(name), while_waiting=follow):
                return self.open(name) or self._write(name, size, chunks)
            time.sleep(random.SystemRandom().uniform(0.01, 0.5))
        raise NoRoomError("other downloads fill it")

    def fetch_unless_begun(self, name: str, size: int, chunks: Chunks) -> BinaryIO | None:
        with self._locks().held(_byte_of(name), wait=False) as is_ours:
            return (self.open(name) or self._write(name, size, chunks)) if is_ours else None

    def fill(self, name: str, size: int, chunks: Chunks) -> None:
        """For a later reader."""
        if file := self.fetch_unless_begun(name, size, chunks):
            file.close()

    def _write(self, name: str, size: int, chunks: Chunks) -> BinaryIO:
        part, written = self.folder / f"{name}{_PART}", 0
        with contextlib.ExitStack() as undo:
            with _disk_faults():
                part.unlink(missing_ok=True)
                file = open(part, "x+b")  # noqa: SIM115
            undo.callback(_discard, file, part)
            self._resize(file, size, size)
            for chunk in chunks():
                note_progress()
                written += len(chunk)
                if written > size:
                    size = self._resize(file, written, written + written // 8)
                with _disk_faults():
                    file.write(chunk)
            with _disk_faults():
                file.flush()
                if written < size:
                    self._resize(file, written, written)
                os.fsync(file.fileno())
                with self._locks().held(_LEDGER):  # or a count could miss the file under both names
                    part.rename(self.folder / name)
                file.seek(0)
            undo.pop_all()
        return file

    def _resize(self, file: BinaryIO, least: int, wanted: int) -> int:
        if least > self.max_bytes:
            raise NoRoomError(f"a file of {least / 1000000000.0:.3g} GB is over its size limit")
        size, locks = min(wanted, self.max_bytes), self._locks()
        with _disk_faults(), locks.held(_LEDGER):
            growth = size - os.fstat(file.fileno()).st_size
            stored, disk = os.pread(locks.descriptor, 8, 0), shutil.disk_usage(self.folder)
            used, free = int.from_bytes(stored, "little"), disk.free - min(_KEPT_FREE_BYTES, disk.total // 20)
            if len(stored) < 8 or (growth > 0 and (used + growth > self.max_bytes or growth > free)):
                used = self._make_room(growth, free)
            os.pwrite(locks.descriptor, (used + max(0, growth)).to_bytes(8, "little"), 0)
            if growth > 0:
                _reserve(file, size - growth, growth)
            os.ftruncate(file.fileno(), size)
        return size

    def _make_room(self, growth: int, free: int) -> int:
        """Returns the bytes that are in use afterwards."""
        files = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if not entry.name.startswith("."):
                    files.append(
                        (not entry.name.endswith(_PART), entry.stat().st_mtime_ns, entry.stat().st_size, entry)
                    )
        used = sum(size for _, _, size, _ in files)
        limit, writing = min(self.max_bytes, used + free) - growth, 0
        target = limit - self.max_bytes // 50 if used > limit else limit  # so that not each file needs a count
        for is_whole, _, size, entry in sorted(files, key=lambda file: file[:2]):
            if is_whole and used <= target:
                break
            with self._locks().held(_byte_of(entry.name.removesuffix(_PART)), wait=False) as is_idle:
                if is_whole or is_idle:
                    Path(entry.path).unlink(missing_ok=True)
                    used -= size
                else:
                    writing += 1
        if used > limit:
            reason = "its disk is full" if limit < self.max_bytes - growth else "it is full"
            raise _CrowdedError(reason) if writing > 1 and limit >= 0 else NoRoomError(reason)
        return used

    def _locks(self) -> "_Locks":
        with _disk_faults(), _process.guard:
            locks = _process.locks.get(self.folder)
            if not locks or not os.fstat(locks.descriptor).st_nlink:
                self._home.create()
                locks = _process.locks[self.folder] = _Locks(self.folder / ".lock")
            return locks


def name_for(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def in_background(task: Callable[[], object]) -> None:
    """Its faults are dropped: whoever needs the file meets them again."""
    with _process.guard:
        _process.tasks.append(task)
        if _process.threads < _BACKGROUND_THREADS:
            _process.threads += 1
            threading.Thread(target=_work, daemon=True).start()


def cancel_background() -> None:
    """Those tasks that have not begun."""
    with _process.guard:
        _process.tasks.clear()


def _follower_of(part: str) -> Callable[[], None]:
    """Waiting for another's download is progress, until the file has stood still for longer than retries last."""
    written, changed_at = 0, time.monotonic()

    def follow() -> None:
        nonlocal written, changed_at
        with contextlib.suppress(OSError):
            if (now := os.stat(part).st_mtime_ns) != written:
                written, changed_at = now, time.monotonic()
        if time.monotonic() - changed_at < retry_seconds():
            note_progress()

    return follow


def _work() -> None:
    while True:
        with _process.guard:
            if not _process.tasks:
                _process.threads -= 1
                return
            task = _process.tasks.popleft()
        with contextlib.suppress(Exception):
            task()


class _Locks:
    """One for each byte of a file. The kernel knows only processes, and closing the file would drop them all."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._guard = threading.Lock()
        self._held: set[int] = set()

    @contextlib.contextmanager
    def held(self, byte: int, *, wait: bool = True, while_waiting: Callable[[], None] = lambda: None) -> Iterator[bool]:
        # Polling, since the kernel would take the waits of different threads for a deadlock.
        pause = 0.001
        while not self._acquire(byte):
            if not wait:
                yield False
                return
            while_waiting()
            time.sleep(pause)
            pause = min(2 * pause, 0.02)
        try:
            yield True
        finally:
            with self._guard:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, byte)
                self._held.remove(byte)

    def _acquire(self, byte: int) -> bool:
        with self._guard:
            if byte in self._held:
                return False
            try:
                fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                raise NoRoomError(f"it cannot be locked ({error.strerror})") from None
            self._held.add(byte)
            return True


class _ProcessState:
    """A forked process inherits neither locks nor threads."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.guard = threading.Lock()
        self.locks: dict[Path, _Locks] = {}
        self.tasks: deque[Callable[[], object]] = deque()
        self.threads = 0


_process = _ProcessState()


def _byte_of(name: str) -> int:
    return 1 + xxhash.xxh3_64_intdigest(name.encode()) % (2**31 - 2)


def _reserve(file: BinaryIO, start: int, length: int) -> None:
    """A sparse file takes no room yet, so downloads that begin together would all count on the same free bytes."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # not every file system can, and a full disk shows in writing too
            os.posix_fallocate(file.fileno(), start, length)


def _discard(file: BinaryIO, path: Path) -> None:
    with contextlib.suppress(OSError):
        file.close()
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoRoomError(str(error.strerror).lower()) from None
