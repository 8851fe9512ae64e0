"""Google Cloud Storage, with Google's application default credentials, or none if there are none."""

import os
from typing import BinaryIO

import google.auth
from google.api_core.exceptions import PreconditionFailed
from google.auth.credentials import AnonymousCredentials, Credentials, with_scopes_if_required
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption

from clipmill.storage.clouds import Cloud, status_from
from clipmill.storage.service import Entry, Status


class Google(Cloud):
    """The library's own retries are off, so that CLIPMILL_RETRY_SECONDS holds."""

    def __init__(self, credentials: Credentials | None = None) -> None:
        self._credentials = credentials or _find_credentials()
        self._client = Client(project=None, credentials=self._credentials)

    def after_fork(self) -> "Google":
        return Google(self._credentials)

    def _is_transient(self, error: Exception) -> bool:
        if isinstance(error, RefreshError):
            return self.has_answered or error.retryable or isinstance(error.__cause__, TransportError)
        return isinstance(error, TransportError | DataCorruption) or super()._is_transient(error)

    def _describe(self, bucket: str, key: str) -> Status | None:
        blob = self._client.bucket(bucket).get_blob(key, retry=None)
        return status_from(blob.size, blob.updated, blob.generation) if blob else None

    def _list(self, bucket: str, prefix: str) -> list[Entry]:
        blobs = self._client.list_blobs(bucket, prefix=prefix, delimiter="/", retry=None)
        files = [Entry(b.name[len(prefix) :], False, status_from(b.size, b.updated, b.generation)) for b in blobs]
        return files + [Entry(name[len(prefix) : -1], True) for name in blobs.prefixes]

    def _read(self, bucket: str, key: str, status: Status, start: int, end: int) -> bytes:
        blob, generation = self._client.bucket(bucket).blob(key), int(status.version)
        return blob.download_as_bytes(
            start=start, end=end - 1, raw_download=True, checksum=None, if_generation_match=generation, retry=None
        )

    def _write(self, bucket: str, key: str, file: BinaryIO, size: int) -> None:
        # Here the library's retries are worth having: they go on from the last chunk.
        self._client.bucket(bucket).blob(key).upload_from_file(file, size=size)

    def _write_if(self, bucket: str, key: str, data: bytes, version: str | None) -> bool:
        blob = self._client.bucket(bucket).blob(key)
        try:
            blob.upload_from_string(data, if_generation_match=int(version or 0), retry=None)
        except PreconditionFailed:
            return False
        return True

    def _delete(self, bucket: str, key: str) -> None:
        self._client.bucket(bucket).delete_blob(key, retry=None)


def _find_credentials() -> Credentials:
    if os.environ.get("STORAGE_EMULATOR_HOST"):
        return AnonymousCredentials()
    try:
        return with_scopes_if_required(google.auth.default()[0], Client.SCOPE)
    except DefaultCredentialsError:
        return AnonymousCredentials()
