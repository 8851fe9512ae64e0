"""A lock for a folder in a bucket, where nothing notices that its holder has died.

The holder rewrites a small object every few seconds. One that stands still is a dead job's.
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


class Lease:
    def __init__(self, folder: Url) -> None:
        self._folder = folder
        self._file = folder / ".lock"
        self._token = secrets.token_hex(8)
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self) -> None:
        if (earlier := self._read()) and not _has_died_here(earlier):
            log.info(f"{self._folder} is locked; waiting to see whether that job is alive")
            for _ in range(_MISSED_RENEWALS):
                time.sleep(RENEWAL_SECONDS)
                if not (now := self._read()):
                    break
                if now != earlier:
                    raise InputError(f"{self._in_use_by(now)}. Stop it, or choose another name.")
        self._write()
        self._renewing.start()

    def check(self) -> None:
        """Raises if another job has taken over: one that started at the same moment, or while this one was frozen."""
        if (now := self._read()) and now.token != self._token:
            raise ClipmillError(f"{self._in_use_by(now)}, so this one stops writing there.")

    def release(self) -> None:
        self._released.set()
        self._renewing.join(RENEWAL_SECONDS)
        if not self._renewing.is_alive():  # or the service is down, and the lock will lapse by itself
            with contextlib.suppress(OSError, ClipmillError):
                self.check()
                self._file.unlink()

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError, ClipmillError):  # the job's own writes report these
                self.check()
                self._write()

    def _write(self) -> None:
        holder = _Holder(socket.gethostname(), os.getpid(), self._token, time.time())
        publish_text(self._file, json.dumps(holder._asdict()))

    def _read(self) -> _Holder | None:
        try:
            stored = json.loads(self._file.read_bytes())
            return _Holder(*(stored[name] for name in _Holder._fields))
        except (FileNotFoundError, ValueError, KeyError, TypeError):  # a local run's lock may have been copied here
            return None

    def _in_use_by(self, holder: _Holder) -> str:
        return f"{self._folder} is in use by another job (process {holder.process} on {holder.host})"


def _has_died_here(holder: _Holder) -> bool:
    if holder.host == socket.gethostname():
        try:
            os.kill(holder.process, 0)
        except (OSError, TypeError) as error:
            return isinstance(error, ProcessLookupError)
    return False
