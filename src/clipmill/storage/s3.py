"""S3 and its look-alikes. Credentials, region and endpoint come from the usual AWS chain."""

import io
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from contextvars import copy_context
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cache, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import boto3
import botocore.exceptions as faults
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import CredentialProvider, CredentialResolver
from botocore.utils import conditionally_calculate_md5, parse_timestamp
from s3transfer.futures import TransferFuture
from s3transfer.manager import TransferConfig, TransferManager

from clipmill.errors import InputError, first_line
from clipmill.storage.readers import ChunkReader
from clipmill.storage.s3_credentials import LastingCredentials
from clipmill.storage.s3_errors import PastTheEndError, RefusedError, explained
from clipmill.storage.s3_small import SmallObjects
from clipmill.storage.service import CHUNK_BYTES, REQUESTS_IN_FLIGHT, Entry, Service, Status, missing, split_address

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_Answer = dict[str, Any]

PART_BYTES = 16 << 20  # an upload has at most 10,000 parts
_QUEUED_CHUNK_BYTES = 2 << 20
_QUEUED_CHUNKS = 4
_PARTS_IN_FLIGHT = 4
_COPIED_PART_BYTES = 1 << 30


class S3(Service):
    def __init__(self, credentials: LastingCredentials | None = None) -> None:
        anonymous = os.environ.get("AWS_NO_SIGN_REQUEST", "").lower() in ("1", "yes", "true")
        self._credentials = credentials or LastingCredentials()
        try:
            session = botocore.session.get_session()
            session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
            session.register_component("credential_provider", CredentialResolver([_Provider(self._credentials)]))
            settings = Config(
                retries={"total_max_attempts": 1},  # ours also cover the bodies
                connect_timeout=10,
                read_timeout=60,
                max_pool_connections=4 * REQUESTS_IN_FLIGHT,
                signature_version=UNSIGNED if anonymous else None,
                **_checksum_settings(session),
            )
            self.client = boto3.Session(botocore_session=session).client("s3", config=settings)
        except (faults.BotoCoreError, ValueError) as error:
            raise InputError(f"The AWS settings are wrong: {first_line(error)}") from None
        for operation in ("PutObject", "UploadPart"):  # every store checks Content-MD5, and Object Lock demands it
            self.client.meta.events.register(f"before-call.s3.{operation}", conditionally_calculate_md5)
        self._small_objects = cache(partial(SmallObjects, session, self.client, anonymous=anonymous))

    def after_fork(self) -> "S3":
        return S3(LastingCredentials(self._credentials))

    def read_small(self, url: str) -> bytes:
        bucket, key = split_address(url)

        def attempt() -> bytes | None:
            with self._explained(url):
                return self._small_objects(bucket).read(key)

        data = self.retry(url, attempt) if self.has_answered else None
        return super().read_small(url) if data is None else data

    def call(self, operation: str, url: str, **arguments: object) -> _Answer:
        bucket, key = split_address(url)
        arguments |= {"Bucket": bucket, "Prefix" if operation.startswith("list") else "Key": key}

        def attempt() -> _Answer:
            if "Body" in arguments:
                cast(BinaryIO, arguments["Body"]).seek(0)
            with self._explained(url):
                return getattr(self.client, operation)(**arguments)

        return self.retry(url, attempt)

    def status(self, url: str) -> Status:
        # Not HEAD, whose errors have no body to tell a wrong key or a missing bucket from a missing object.
        def attempt() -> Status:
            status, body = self.request_bytes(url, 0, 1)
            list(body)
            return status

        if not split_address(url)[1]:
            raise missing(url)
        return self.retry(url, attempt)

    def entries(self, folder: str, after: str = "") -> Iterator[Entry]:
        url = folder.rstrip("/") + "/"
        prefix = split_address(url)[1]
        place = {"StartAfter": prefix + after} if after else {}
        while True:
            page = self.call("list_objects_v2", url, Delimiter="/", **place)
            for item in page.get("CommonPrefixes", ()):
                if not (name := item["Prefix"][len(prefix) : -1]):
                    raise InputError(f"Some keys begin with {url}/, with a doubled slash. Rename them.")
                yield Entry(name, True)
            for item in page.get("Contents", ()):
                if name := item["Key"][len(prefix) :]:  # consoles make an empty object for a folder
                    yield Entry(name, False, _status(item, item["Size"]))
            if not page.get("IsTruncated"):
                return
            place = {"ContinuationToken": page["NextContinuationToken"]}

    def request_bytes(self, url: str, start: int, end: int | None) -> tuple[Status, Iterator[bytes]]:
        bucket, key = split_address(url)
        try:
            with self._explained(url):
                span = f"bytes={start}-{'' if end is None else end - 1}"
                answer = self.client.get_object(Bucket=bucket, Key=key, Range=span)
        except PastTheEndError:
            answer = self.call("head_object", url)
            return _status(answer, answer["ContentLength"]), iter(())

        def body() -> Iterator[bytes]:
            with self._explained(url), closing(answer["Body"]):
                yield from answer["Body"].iter_chunks(CHUNK_BYTES)

        size = answer["ContentRange"].rpartition("/")[2] if "ContentRange" in answer else answer["ContentLength"]
        return _status(answer, int(size)), body()

    @contextmanager
    def upload(self, url: str) -> Iterator[BinaryIO]:
        with self._transfer_manager(PART_BYTES) as manager:
            chunks: SimpleQueue[bytes | None] = SimpleQueue()
            transfer = manager.upload(io.BufferedReader(ChunkReader(iter(chunks.get, None))), *split_address(url))
            try:
                file = _QueueWriter(chunks, transfer)
                yield cast(BinaryIO, file)
                file.send()
            except BaseException:
                transfer.cancel()
                raise
            finally:
                chunks.put(None)
            transfer.result()

    def copy(self, source: str, target: str) -> None:
        """Within the service: the bytes do not pass through this machine."""
        self.status(source)  # the manager's HEAD request would not say what is wrong
        bucket, key = split_address(source)
        with self._transfer_manager(_COPIED_PART_BYTES) as manager:
            manager.copy({"Bucket": bucket, "Key": key}, *split_address(target)).result()

    def write_if(self, url: str, data: bytes, version: str | None) -> bool:
        # Without quotes: AWS takes both spellings, and some other stores only this one.
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            self.call("put_object", url, Body=io.BytesIO(data), **condition)
        except (RefusedError, FileNotFoundError):
            return False
        return True

    def delete(self, url: str) -> None:
        self.call("delete_object", url)

    def drop_unfinished_uploads(self, folder: str) -> None:
        url = folder.rstrip("/") + "/"
        bucket, _ = split_address(url)
        with suppress(OSError):  # this takes rights that writing does not
            for upload in self.call("list_multipart_uploads", url, Delimiter="/").get("Uploads", ()):
                self.call("abort_multipart_upload", f"s3://{bucket}/{upload['Key']}", UploadId=upload["UploadId"])

    def _explained(self, url: str) -> AbstractContextManager[None]:
        return explained(url, self._credentials, has_answered=self.has_answered)

    def _transfer_manager(self, part_bytes: int) -> TransferManager:
        config = TransferConfig(
            multipart_threshold=part_bytes,
            multipart_chunksize=part_bytes,
            max_request_concurrency=_PARTS_IN_FLIGHT,
            max_in_memory_upload_chunks=_PARTS_IN_FLIGHT,
        )
        return TransferManager(_RetryClient(self), config)


class _Provider(CredentialProvider):
    def __init__(self, credentials: LastingCredentials) -> None:
        self._credentials = credentials

    def load(self) -> LastingCredentials:
        return self._credentials


class _RetryClient:
    """The client of one transfer. Each request gets our retries and messages, so an outage costs only a part."""

    def __init__(self, service: S3) -> None:
        self.meta = service.client.meta
        self._service = service
        self._mark = secrets.token_hex(8)
        self._context = copy_context()  # so that the manager's threads show progress for the caller

    def __getattr__(self, operation: str) -> Callable[..., _Answer]:
        return partial(self._call, operation)

    def create_multipart_upload(self, **arguments: object) -> _Answer:
        return self._call("create_multipart_upload", **arguments | {"Metadata": {"clipmill-upload": self._mark}})

    def complete_multipart_upload(self, **arguments: object) -> _Answer:
        try:
            return self._call("complete_multipart_upload", **arguments)
        except FileNotFoundError:  # an earlier attempt may have worked, and its answer been lost
            stored = self._call("head_object", Bucket=arguments["Bucket"], Key=arguments["Key"])
            if self._mark not in stored["Metadata"].values():
                raise
            return stored

    def _call(self, operation: str, **arguments: object) -> _Answer:
        url = f"s3://{arguments['Bucket']}/{arguments['Key']}"
        return self._context.copy().run(self._service.call, operation, url, **arguments)


class _QueueWriter(io.RawIOBase):
    """The transfer manager reads from a file, and our callers write to one. A queue joins them, with no disk."""

    def __init__(self, chunks: SimpleQueue[bytes | None], transfer: TransferFuture) -> None:
        self._chunks = chunks
        self._transfer = transfer
        self._pending = bytearray()
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer") -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _QUEUED_CHUNK_BYTES):
            self._pending += view[start : start + _QUEUED_CHUNK_BYTES]
            if len(self._pending) >= _QUEUED_CHUNK_BYTES:
                self.send()
        self._size += len(view)
        return len(view)

    def send(self) -> None:
        # Not a blocking `put`: a transfer that has failed may never read again.
        while self._chunks.qsize() >= _QUEUED_CHUNKS and not self._transfer.done():
            time.sleep(0.005)
        if self._pending and not self._transfer.done():
            self._chunks.put(bytes(self._pending))
        self._pending.clear()


def _checksum_settings(session: botocore.session.Session) -> dict[str, str]:
    """Unless the user says otherwise. Several stores reject boto3's default, a checksum that trails the body."""
    profile = session.get_scoped_config()
    names = ("request_checksum_calculation", "response_checksum_validation")
    return {name: os.environ.get(f"AWS_{name.upper()}") or profile.get(name, "when_required") for name in names}


def _parse_time(text: str) -> datetime:
    """botocore's own parser takes most of the time of a listing."""
    with suppress(ValueError, AttributeError):
        return parsedate_to_datetime(text) if text.endswith("GMT") else datetime.fromisoformat(text)
    return parse_timestamp(text)


def _status(answer: _Answer, size: int) -> Status:
    # Whole seconds, since a listing may be more exact than a header.
    return Status(size, int(answer["LastModified"].timestamp()) * 10**9, answer["ETag"].strip('"'))
