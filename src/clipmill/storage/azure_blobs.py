"""Azure Blob Storage, with the account in AZURE_STORAGE_CONNECTION_STRING."""

import os
from typing import BinaryIO

from azure.core import MatchConditions
from azure.core.exceptions import HttpResponseError
from azure.storage.blob import BlobServiceClient

from clipmill.errors import InputError, first_line
from clipmill.storage.clouds import Cloud, status_from
from clipmill.storage.service import Entry, Status

_ACCOUNT = "AZURE_STORAGE_CONNECTION_STRING"


class Azure(Cloud):
    def __init__(self) -> None:
        try:
            self._client = BlobServiceClient.from_connection_string(os.environ.get(_ACCOUNT, ""))
        except ValueError as error:
            raise InputError(f"az:// needs a storage account in {_ACCOUNT}: {first_line(error)}") from None

    def _describe(self, bucket: str, key: str) -> Status | None:
        blob = self._client.get_blob_client(bucket, key).get_blob_properties()
        return None if blob.metadata.get("hdi_isfolder") else status_from(blob.size, blob.last_modified, blob.etag)

    def _list(self, bucket: str, prefix: str) -> list[Entry]:
        return [
            Entry(blob.name[len(prefix) : -1], True)
            if blob.name.endswith("/")
            else Entry(blob.name[len(prefix) :], False, status_from(blob.size, blob.last_modified, blob.etag))
            for blob in self._client.get_container_client(bucket).walk_blobs(prefix or None)
        ]

    def _read(self, bucket: str, key: str, status: Status, start: int, end: int) -> bytes:
        blob = self._client.get_blob_client(bucket, key)
        return blob.download_blob(start, end - start, **_only_at(status.version)).readall()

    def _write(self, bucket: str, key: str, file: BinaryIO, size: int) -> None:
        self._client.get_blob_client(bucket, key).upload_blob(file, length=size, overwrite=True)

    def _write_if(self, bucket: str, key: str, data: bytes, version: str | None) -> bool:
        condition = {"overwrite": True, **_only_at(version)} if version else {"overwrite": False}
        try:
            self._client.get_blob_client(bucket, key).upload_blob(data, **condition)
        except HttpResponseError as error:
            if error.status_code not in (409, 412):
                raise
            return False
        return True

    def _delete(self, bucket: str, key: str) -> None:
        self._client.get_blob_client(bucket, key).delete_blob()


def _only_at(version: str) -> dict[str, object]:
    return {"etag": f'"{version}"', "match_condition": MatchConditions.IfNotModified}
