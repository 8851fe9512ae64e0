"""Remote objects as files, with nothing kept on disk."""

import io
import os
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from clipmill.storage.service import Service

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_FIRST_BLOCK = 1 << 16
_LARGEST_BLOCK = 1 << 24


class RangeReader(io.RawIOBase):
    """Seekable. Its requests grow while reading goes forward, so that a header is cheap and a scan is too."""

    def __init__(self, service: Service, url: str) -> None:
        self._service = service
        self._url = url
        self._status = service.status(url)
        self._position = 0
        self._blocks: deque[tuple[int, bytes]] = deque([(0, b"")], maxlen=2)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._status.size}[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._status.size:
            return 0
        start, block = self._block_at(self._position)
        target = memoryview(buffer)
        part = memoryview(block)[self._position - start :][: len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _block_at(self, position: int) -> tuple[int, bytes]:
        for start, block in self._blocks:
            if start <= position < start + len(block):
                return start, block
        last_start, last = self._blocks[-1]
        size = min(_LARGEST_BLOCK, max(_FIRST_BLOCK, 4 * len(last)))
        goes_on = 0 <= position - (last_start + len(last)) < size
        start, size = (last_start + len(last), size) if goes_on else (position, _FIRST_BLOCK)
        self._blocks.append((start, b"".join(self._service.chunks(self._url, start, start + size, self._status))))
        return self._blocks[-1]


class ChunkReader(io.RawIOBase):
    """Reads forward only."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        target = memoryview(buffer)
        part, self._rest = self._rest[: len(target)], self._rest[len(target) :]
        target[: len(part)] = part
        return len(part)
