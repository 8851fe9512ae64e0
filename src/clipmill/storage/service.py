"""What clipmill needs of a storage service, and patience with its passing faults."""

import errno
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, TypeVar

from clipmill.errors import ClipmillError, InputError
from clipmill.interruption import pause_before_retry
from clipmill.liveness import note_progress
from clipmill.terminal import log

T = TypeVar("T")

REQUESTS_IN_FLIGHT = 16
CHUNK_BYTES = 1 << 18
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_SECONDS_FOR_A_FIRST_ANSWER = 8
_SECONDS_BEFORE_A_WARNING = 10
_LONGEST_PAUSE = 20


class Status(NamedTuple):
    size: int
    modified_ns: int
    version: str = ""  # the service's tag for these contents; local files have none


class Entry(NamedTuple):
    name: str
    is_folder: bool
    status: Status | None = None  # where the listing gives it for nothing


class TransientError(Exception):
    """The same request may well succeed later."""


class UnreachableError(TransientError):
    """No connection was made."""


class ChangedError(ClipmillError):
    """An object was replaced while it was in use."""


class Service:
    """Methods take whole URLs, and ride out passing faults themselves.

    A missing object raises `FileNotFoundError` and a forbidden one `PermissionError`, as a file would. Faults of the
    service are `ClipmillError`s, so that no caller can take one for the absence of data.
    """

    has_answered = False

    def after_fork(self) -> "Service":
        """The same service for a child process, which shares the credentials but not the sockets."""
        return type(self)()

    def status(self, url: str) -> Status:
        raise NotImplementedError

    def entries(self, folder: str, after: str = "") -> Iterator[Entry]:
        """What is directly inside, from the first name past `after`; files come in the order of their names."""
        raise NotImplementedError

    def request_bytes(self, url: str, start: int, end: int | None) -> tuple[Status, Iterator[bytes]]:
        """One attempt, which may raise `TransientError` at any point. `start` may be past the object's end."""
        raise NotImplementedError

    def upload(self, url: str) -> AbstractContextManager[BinaryIO]:
        """A file to write to, whose contents appear whole when the context ends well, and otherwise not at all."""
        raise read_only(url)

    def write_if(self, url: str, data: bytes, version: str | None) -> bool:
        """Store `data` if the object is at `version`, or with None if it is missing. False if the store refuses.

        It may also refuse because an earlier attempt has worked, or because it has no conditional writes.
        """
        raise read_only(url)

    def copy(self, source: str, target: str) -> None:
        with self.upload(target) as file:
            for chunk in self.chunks(source):
                file.write(chunk)

    def delete(self, url: str) -> None:
        raise read_only(url)

    def drop_unfinished_uploads(self, folder: str) -> None:
        """For services that keep the parts of an upload whose process was killed."""

    def chunks(self, url: str, start: int = 0, end: int | None = None, like: Status | None = None) -> Iterator[bytes]:
        """The bytes of a range, going on from the offset after a cut. The object must stay `like` it was.

        Without a version, `like` says only its size, and a time that it is no newer than.
        """
        backoff = _Backoff(self, url)
        while end is None or start < end:
            try:
                status, body = self.request_bytes(url, start, end)
                self.has_answered = True
                if like and _differs(status, like):
                    raise ChangedError(f"{url} has changed while it was in use. Restore it to continue this job.")
                stop = status.size if end is None else min(end, status.size)
                for chunk in body:
                    like, end = status, stop  # until its first byte, any version will do
                    start += len(chunk)
                    backoff.reset()
                    note_progress()
                    yield chunk
                if start < stop:
                    raise TransientError("the answer ended early")
                return
            except TransientError as error:
                backoff.wait(error)

    def read_current(self, url: str) -> tuple[bytes, str]:
        """The contents and version of a small object that may be replaced at any moment."""

        def attempt() -> tuple[bytes, str]:
            status, body = self.request_bytes(url, 0, None)
            if len(data := b"".join(body)) != status.size:
                raise TransientError("the answer ended early")
            return data, status.version

        return self.retry(url, attempt)

    def read_small(self, url: str) -> bytes:
        """One of many small objects, for which a service may have a cheaper way."""
        return b"".join(self.chunks(url))

    def retry(self, url: str, action: Callable[[], T]) -> T:
        backoff = _Backoff(self, url)
        while True:
            try:
                result = action()
            except TransientError as error:
                backoff.wait(error)
            except OSError:
                self.has_answered = True
                raise
            else:
                self.has_answered = True
                note_progress()
                return result


def split_address(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def missing(url: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, "No such object", url)


def forbidden(url: str, reason: str = "Access denied; check the credentials and their rights") -> OSError:
    return PermissionError(errno.EACCES, reason, url)


def read_only(url: str) -> OSError:
    return OSError(errno.EROFS, "This kind of address is read-only", url)


def _differs(status: Status, like: Status) -> bool:
    is_other = status.version != like.version if like.version else status.modified_ns > like.modified_ns
    return is_other or status.size != like.size


def retry_seconds() -> float:
    given = os.environ.get("CLIPMILL_RETRY_SECONDS") or "600"
    try:
        return float(given)
    except ValueError:
        raise InputError(f"CLIPMILL_RETRY_SECONDS is {given!r}. Set it to a number.") from None


class _Backoff:
    def __init__(self, service: Service, url: str) -> None:
        self._service = service
        self._url = url
        self.reset()

    def reset(self) -> None:
        self._failing_since: float | None = None
        self._pause = 0.05
        self._warned = False

    def wait(self, error: TransientError) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        failing_for = time.monotonic() - self._failing_since
        # A service that has never answered is more likely mistyped than down.
        never_seen = isinstance(error, UnreachableError) and not self._service.has_answered
        if failing_for >= min(retry_seconds(), _SECONDS_FOR_A_FIRST_ANSWER if never_seen else float("inf")):
            cure = (
                "Check the address and the network" if never_seen else "Run the same command again when it is available"
            )
            raise ClipmillError(f"{self._url} has failed for {failing_for:.0f} s ({error}). {cure}.") from None
        if failing_for >= _SECONDS_BEFORE_A_WARNING and not self._warned:
            self._warned = True
            log.warning(f"{self._url} keeps failing ({error}); still trying.")
        note_progress()  # retries have a deadline of their own, with a better message
        # Not the global generator, which augmentation seeds.
        pause_before_retry(random.SystemRandom().uniform(0.5, 1) * self._pause)
        self._pause = min(2 * self._pause, 2 if never_seen else _LONGEST_PAUSE)
