"""Torch files with a checksum over every byte.

The SHA-256 of the archive goes into its ZIP comment, so the file stays one that `torch.load` opens.
"""

import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal, cast

import torch

from clipmill.contracts import Json
from clipmill.errors import ClipmillError
from clipmill.liveness import note_progress
from clipmill.storage.files import publish, read_ranges, status_of
from clipmill.storage.urls import Place

_LABEL = b"clipmill-sha256:"
_COMMENT_LENGTH = len(_LABEL) + 64
# An archive ends with its comment's length, which was zero when it was hashed.
_NO_COMMENT = b"\0\0"
_PREFIX = struct.pack("<H", _COMMENT_LENGTH) + _LABEL
_SEAL_LENGTH = 2 + _COMMENT_LENGTH


class HashingWriter:
    """Passes on all but the last `held_back` bytes, since an upload cannot seek back to change them."""

    def __init__(self, file: BinaryIO, held_back: int) -> None:
        self.digest = hashlib.sha256()
        self.failure: Exception | None = None
        self._file = file
        self._held_back = held_back
        self._held = b""
        self._size = 0

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        self.digest.update(view)
        self._size += len(view)
        earlier, rest = (b"", self._held + view) if len(view) < self._held_back else (self._held, view)
        cut = max(0, len(rest) - self._held_back)
        self._held = bytes(rest[cut:])
        try:
            self._file.writelines([earlier, rest[:cut]])
        except (OSError, ClipmillError) as error:
            self.failure = self.failure or error
            raise
        note_progress()
        return len(view)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        """Publishing does that."""

    close = flush


@contextmanager
def hashing(file: BinaryIO, held_back: int = 0) -> Iterator[HashingWriter]:
    writer = HashingWriter(file, held_back)
    try:
        yield writer
    except RuntimeError as error:  # torch hides a full disk behind a failed assertion
        raise writer.failure or error from None


def save_sealed(contents: Json, path: Place) -> None:
    with publish(path) as file, hashing(file, len(_NO_COMMENT)) as writer:
        torch.save(contents, cast(BinaryIO, writer))
        file.write(_PREFIX + writer.digest.hexdigest().encode())


def have_same_seal(first: Place, second: Place) -> bool:
    """Whether both were written with the same contents. Reads only their ends."""
    try:
        return _seal_of(first) == _seal_of(second)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False


def has_seal(path: Place) -> bool:
    return _seal_of(path).startswith(_PREFIX)


def _seal_of(path: Place) -> bytes:
    size = status_of(path).size
    return bytes(read_ranges(path, [(max(0, size - _SEAL_LENGTH), size)])[0])


def check_seal(path: Path) -> Literal["sound", "broken", "absent"]:
    with open(path, "rb") as file:
        remaining = os.fstat(file.fileno()).st_size - _SEAL_LENGTH
        file.seek(max(0, remaining))
        seal = file.read()
        if not seal.startswith(_PREFIX):
            return "absent"
        file.seek(0)
        digest = hashlib.sha256()
        while remaining > 0 and (chunk := file.read(min(remaining, 1 << 22))):
            digest.update(chunk)
            remaining -= len(chunk)
        digest.update(_NO_COMMENT)
    return "sound" if seal == _PREFIX + digest.hexdigest().encode() else "broken"
