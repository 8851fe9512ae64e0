"""What Google Cloud Storage and Azure Blob Storage have in common. Each is used through its vendor's client."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import BinaryIO, TypeVar, cast

from clipmill.errors import ClipmillError, first_line
from clipmill.liveness import note_progress
from clipmill.storage.service import (
    TRANSIENT_STATUSES,
    Entry,
    Service,
    Status,
    TransientError,
    forbidden,
    missing,
    split_address,
)

T = TypeVar("T")

_MOST_BYTES_A_REQUEST = 1 << 24
_CUT_CONNECTIONS = ("Connection", "Timeout", "Incomplete", "Chunked", "Retry", "ServiceRe", "Protocol")


class Cloud(Service):
    def status(self, url: str) -> Status:
        return self._call(url, lambda: self._status(url))

    def entries(self, folder: str, after: str = "") -> Iterator[Entry]:
        bucket, prefix = split_address(folder.rstrip("/") + "/")
        entries = sorted(self._call(folder, lambda: self._list(bucket, prefix)), key=lambda entry: entry.name)
        return (entry for entry in entries if entry.name > after)

    def request_bytes(self, url: str, start: int, end: int | None) -> tuple[Status, Iterator[bytes]]:
        with self._explained(url):
            status = self._status(url)
        end = status.size if end is None else min(end, status.size)

        def body() -> Iterator[bytes]:
            for first in range(start, end, _MOST_BYTES_A_REQUEST):
                with self._explained(url):
                    yield self._read(*split_address(url), status, first, min(end, first + _MOST_BYTES_A_REQUEST))

        return status, body()

    @contextmanager
    def upload(self, url: str) -> Iterator[BinaryIO]:
        with tempfile.NamedTemporaryFile(prefix="clipmill-") as file:
            yield cast(BinaryIO, file)
            file.flush()

            def attempt() -> None:
                with _ProgressReader(io.FileIO(file.name)) as contents:
                    self._write(*split_address(url), contents, os.path.getsize(file.name))

            self._call(url, attempt)

    def write_if(self, url: str, data: bytes, version: str | None) -> bool:
        return self._call(url, lambda: self._write_if(*split_address(url), data, version))

    def delete(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._call(url, lambda: self._delete(*split_address(url)))

    def _status(self, url: str) -> Status:
        bucket, key = split_address(url)
        if not key or (status := self._describe(bucket, key)) is None:
            raise missing(url)
        return status

    def _call(self, url: str, action: Callable[[], T]) -> T:
        return self.retry(url, self._explained(url)(action))

    @contextmanager
    def _explained(self, url: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:
            if self._is_transient(error):
                raise TransientError(first_line(error)) from None
            by_status = {401: forbidden(url), 403: forbidden(url), 404: missing(url)}
            raise by_status.get(_code(error)) or ClipmillError(f"Cannot use {url}: {first_line(error)}") from None

    def _is_transient(self, error: Exception) -> bool:
        """412 is for an object that was replaced between a look at it and a read."""
        is_cut = any(word in type(error).__name__ for word in _CUT_CONNECTIONS)
        return is_cut or _code(error) in (*TRANSIENT_STATUSES, 412)

    def _describe(self, bucket: str, key: str) -> Status | None:
        raise NotImplementedError

    def _list(self, bucket: str, prefix: str) -> list[Entry]:
        raise NotImplementedError

    def _read(self, bucket: str, key: str, status: Status, start: int, end: int) -> bytes:
        raise NotImplementedError

    def _write(self, bucket: str, key: str, file: BinaryIO, size: int) -> None:
        raise NotImplementedError

    def _write_if(self, bucket: str, key: str, data: bytes, version: str | None) -> bool:
        raise NotImplementedError

    def _delete(self, bucket: str, key: str) -> None:
        raise NotImplementedError


class _ProgressReader(io.BufferedReader):
    """A vendor's client uploads a file in one call, which would look like a hang if the file is large."""

    def read(self, size: int | None = -1, /) -> bytes:
        note_progress()
        return super().read(size)


def status_from(size: int, modified: datetime, version: object) -> Status:
    return Status(size, int(modified.timestamp()) * 10**9, str(version).strip('"'))


def _code(error: Exception) -> int:
    """The vendors' errors have only an HTTP status in common."""
    return getattr(error, "status_code", None) or getattr(error, "code", None) or 0
