"""Local files: reading parts, and writing so that they appear whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_UNFINISHED = ".unfinished"


def read_ranges(path: str | Path, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
    """The bytes of each (start, end); a range past the end of the file comes back short."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return read_open_ranges(descriptor, ranges)
    finally:
        os.close(descriptor)


def read_open_ranges(descriptor: int, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
    return [os.pread(descriptor, end - start, start) for start, end in ranges]


@contextlib.contextmanager
def publish(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the name `path` only once all of it is on disk."""
    with _replacing(path) as temporary, open(temporary, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_behind(file: BinaryIO) -> None:
    """Start writing out, and give back the memory of what is out already.

    A long copy then reuses a few pages, leaves its input in the cache, and has little to wait for at the end.
    """
    if hasattr(os, "posix_fadvise"):
        file.flush()
        with contextlib.suppress(OSError):  # an upload has no descriptor
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def try_link(path: Path, target_name: str) -> bool:
    """False where the file system has no links."""
    try:
        with _replacing(path) as temporary:
            os.symlink(target_name, temporary)
    except OSError:
        return False
    return True


def remove_unfinished(folder: Path) -> None:
    for path in folder.glob(f".*{_UNFINISHED}"):
        path.unlink()


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}{_UNFINISHED}")
    try:
        yield temporary
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    # Makes the rename survive a power cut. Some network file systems cannot do it.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
