"""A lock for a folder in a bucket, where nothing notices that its holder has died.

The holder rewrites a small object every few seconds. One that stands still is a dead job's. Each write is on the
condition that the object is still as it was read, so of two jobs that start together only one gets through.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from typing import NamedTuple

from clipmill.errors import ClipmillError, InputError
from clipmill.storage.files import publish_text
from clipmill.storage.urls import Url
from clipmill.terminal import log

RENEWAL_SECONDS = 3.0
_MISSED_RENEWALS = 7


class _Holder(NamedTuple):
    host: str
    process: int
    token: str
    renewed: float


class _Seen(NamedTuple):
    holder: _Holder | None
    version: str | None  # None if there is no object


class Lease:
    def __init__(self, folder: Url) -> None:
        self._folder = folder
        self._file = folder / ".lock"
        self._token = secrets.token_hex(8)
        self._lost_to: _Holder | None = None
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self) -> None:
        free = self._wait_until_free()
        was_conditional = self._write(free)
        self._confirm()
        # Some stores ignore conditions, and so accept a stale one. There the last writer wins, once all have written.
        if not was_conditional or self._write_if(free):
            time.sleep(RENEWAL_SECONDS)
            self._confirm()
        self._renewing.start()

    def check(self) -> None:
        """Raises if another job has taken over, as it may while this one is frozen or cut off from the store."""
        self._read_own()

    def release(self) -> None:
        self._released.set()
        self._renewing.join(RENEWAL_SECONDS)
        if not self._renewing.is_alive():  # or the service is down, and the lock will lapse by itself
            with contextlib.suppress(OSError, ClipmillError):
                self.check()
                self._file.unlink()

    def _wait_until_free(self) -> _Seen:
        earlier = self._read()
        if not earlier.holder or _has_died_here(earlier.holder):
            return earlier
        log.info(f"{self._folder} is locked; waiting to see whether that job is alive")
        for _ in range(_MISSED_RENEWALS):
            time.sleep(RENEWAL_SECONDS)
            now = self._read()
            if not now.holder:
                return now
            if now.holder != earlier.holder:
                raise self._refusal(now.holder)
        return earlier

    def _confirm(self) -> None:
        holder = self._read().holder
        if not holder:
            raise ClipmillError(f"{self._file} was deleted as this job took it. Run the same command again.")
        if holder.token != self._token:
            raise self._refusal(holder)

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS) and not self._lost_to:
            with contextlib.suppress(OSError, ClipmillError):  # the job's own writes report these
                self._write(self._read_own())

    def _read_own(self) -> _Seen:
        seen = self._read()
        if seen.holder and seen.holder.token != self._token:
            self._lost_to = seen.holder  # for good: that job may write, finish and delete its lock
        if self._lost_to:
            raise ClipmillError(f"{self._in_use_by(self._lost_to)}, so this one stops writing there.")
        return seen

    def _write(self, seen: _Seen) -> bool:
        """Unless the object has changed since it was seen. Returns whether the store itself saw to that."""
        if self._write_if(seen) or self._read().version != seen.version:
            return True
        publish_text(self._file, self._text())  # the store refuses conditions
        return False

    def _write_if(self, seen: _Seen) -> bool:
        return self._file.service.write_if(self._file.text, self._text().encode(), seen.version)

    def _text(self) -> str:
        return json.dumps(_Holder(socket.gethostname(), os.getpid(), self._token, time.time())._asdict())

    def _read(self) -> _Seen:
        try:
            data, version = self._file.service.read_current(self._file.text)
        except FileNotFoundError:
            return _Seen(None, None)
        try:
            stored = json.loads(data)
            return _Seen(_Holder(*(stored[name] for name in _Holder._fields)), version)
        except (ValueError, KeyError, TypeError):  # a local run's lock may have been copied here
            return _Seen(None, version)

    def _refusal(self, holder: _Holder) -> InputError:
        return InputError(f"{self._in_use_by(holder)}. Stop it, or choose another name.")

    def _in_use_by(self, holder: _Holder) -> str:
        return f"{self._folder} is in use by another job (process {holder.process} on {holder.host})"


def _has_died_here(holder: _Holder) -> bool:
    if holder.host == socket.gethostname():
        try:
            os.kill(holder.process, 0)
        except (OSError, TypeError) as error:
            return isinstance(error, ProcessLookupError)
    return False
