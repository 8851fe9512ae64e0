"""Google Cloud Storage and Azure Blob Storage. cloudpathlib finds the credentials, and deletes.

It reads only whole objects, lists only names, and lists before each upload, so the rest uses the vendor's client.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, BinaryIO, TypeVar, cast

from cloudpathlib import implementation_registry
from cloudpathlib.exceptions import CloudPathException, MissingDependenciesError, NoStatError

from clipmill.errors import ClipmillError, InputError, first_line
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


class _Cloud(Service):
    def __init__(self, extra: str) -> None:
        try:
            self._client: Any = implementation_registry[extra].client_class()
        except MissingDependenciesError:
            raise InputError(f"This cloud needs its own library. Install clipmill with the [{extra}] extra.") from None
        except (CloudPathException, ValueError) as error:
            raise InputError(f"The cloud's settings are wrong: {first_line(error)}") from None

    def status(self, url: str) -> Status:
        bucket, key = split_address(url)
        if not key:
            raise missing(url)
        return self._call(url, lambda: self._describe(bucket, key))

    def entries(self, folder: str, after: str = "") -> Iterator[Entry]:
        bucket, prefix = split_address(folder.rstrip("/") + "/")
        entries = sorted(self._call(folder, lambda: self._list(bucket, prefix)), key=lambda entry: entry.name)
        return (entry for entry in entries if entry.name > after)

    def request_bytes(self, url: str, start: int, end: int | None) -> tuple[Status, Iterator[bytes]]:
        status = self.status(url)
        end = status.size if end is None else min(end, status.size)

        def body() -> Iterator[bytes]:
            for first in range(start, end, _MOST_BYTES_A_REQUEST):
                with _explained(url):
                    yield self._read(*split_address(url), status, first, min(end, first + _MOST_BYTES_A_REQUEST))

        return status, body()

    @contextmanager
    def upload(self, url: str) -> Iterator[BinaryIO]:
        with tempfile.NamedTemporaryFile(prefix="clipmill-") as file:
            yield cast(BinaryIO, file)
            file.flush()
            self._call(url, lambda: self._write(*split_address(url), file.name))

    def delete(self, url: str) -> None:
        self._call(url, lambda: self._client.CloudPath(url).unlink(missing_ok=True))

    def _call(self, url: str, action: Callable[[], T]) -> T:
        return self.retry(url, _explained(url)(action))

    def _describe(self, bucket: str, key: str) -> Status:
        raise NotImplementedError

    def _list(self, bucket: str, prefix: str) -> list[Entry]:
        raise NotImplementedError

    def _read(self, bucket: str, key: str, status: Status, start: int, end: int) -> bytes:
        raise NotImplementedError

    def _write(self, bucket: str, key: str, filename: str) -> None:
        raise NotImplementedError


class Google(_Cloud):
    def __init__(self) -> None:
        super().__init__("gs")

    def _describe(self, bucket: str, key: str) -> Status:
        if (blob := self._client.client.bucket(bucket).get_blob(key)) is None:
            raise NoStatError
        return _status(blob.size, blob.updated, blob.generation)

    def _list(self, bucket: str, prefix: str) -> list[Entry]:
        blobs = self._client.client.list_blobs(bucket, prefix=prefix, delimiter="/")
        files = [Entry(b.name[len(prefix) :], False, _status(b.size, b.updated, b.generation)) for b in blobs]
        return files + [Entry(name[len(prefix) : -1], True) for name in blobs.prefixes]

    def _read(self, bucket: str, key: str, status: Status, start: int, end: int) -> bytes:
        blob = self._client.client.bucket(bucket).blob(key)
        return blob.download_as_bytes(
            start=start, end=end - 1, raw_download=True, checksum=None, if_generation_match=int(status.version)
        )

    def _write(self, bucket: str, key: str, filename: str) -> None:
        self._client.client.bucket(bucket).blob(key).upload_from_filename(filename)


class Azure(_Cloud):
    def __init__(self) -> None:
        super().__init__("azure")

    def _describe(self, bucket: str, key: str) -> Status:
        blob = self._client.service_client.get_blob_client(bucket, key).get_blob_properties()
        if blob.metadata.get("hdi_isfolder"):
            raise NoStatError
        return _status(blob.size, blob.last_modified, blob.etag)

    def _list(self, bucket: str, prefix: str) -> list[Entry]:
        return [
            Entry(blob.name[len(prefix) : -1], True)
            if blob.name.endswith("/")
            else Entry(blob.name[len(prefix) :], False, _status(blob.size, blob.last_modified, blob.etag))
            for blob in self._client.service_client.get_container_client(bucket).walk_blobs(prefix or None)
        ]

    def _read(self, bucket: str, key: str, status: Status, start: int, end: int) -> bytes:
        blob = self._client.service_client.get_blob_client(bucket, key)
        return blob.download_blob(start, end - start, if_match=f'"{status.version}"').readall()

    def _write(self, bucket: str, key: str, filename: str) -> None:
        with open(filename, "rb") as file:
            self._client.service_client.get_blob_client(bucket, key).upload_blob(file, overwrite=True)


def _status(size: int, modified: datetime, version: object) -> Status:
    return Status(size, int(modified.timestamp()) * 10**9, str(version).strip('"'))


@contextmanager
def _explained(url: str) -> Iterator[None]:
    """The vendors' errors have only an HTTP status in common, and their libraries may not be installed."""
    try:
        yield
    except NoStatError:
        raise missing(url) from None
    except Exception as error:
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        if status in (*TRANSIENT_STATUSES, 412) or any(word in type(error).__name__ for word in _CUT_CONNECTIONS):
            raise TransientError(first_line(error)) from None
        by_status = {401: forbidden(url), 403: forbidden(url), 404: missing(url)}
        raise by_status.get(status or 0) or ClipmillError(f"Cannot use {url}: {first_line(error)}") from None
