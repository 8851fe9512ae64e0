"""Addresses in buckets and on the web, with as much of `Path`'s interface as clipmill uses."""

import fnmatch
import io
import os
import posixpath
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

from clipmill.errors import InputError
from clipmill.storage.readers import RangeReader
from clipmill.storage.service import Service

_URL = re.compile(r"\w\w+://")
# Imported on first use: their libraries are slow to load.
_SERVICES = {
    "s3": "s3.S3",
    "http": "web.Web",
    "https": "web.Web",
    "gs": "gcs.Google",
    "az": "azure_blobs.Azure",
    "hf": "hub.Hub",
}
_EXTRAS = {"gs": "gs", "az": "azure"}
_SETTINGS = (
    *("AWS_ENDPOINT_URL", "AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    *("STORAGE_EMULATOR_HOST", "AZURE_STORAGE_CONNECTION_STRING", "HF_ENDPOINT"),
)


@dataclass(frozen=True, order=True)
class Url:
    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def service(self) -> Service:
        return _connections.service(self.text)

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> "Url":
        return Url(posixpath.dirname(self.text)) if self.text.count("/") > 2 else self

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def resolve(self) -> "Url":
        return self

    def is_file(self) -> bool:
        try:
            self.service.status(self.text)
        except FileNotFoundError:
            return False
        return True

    def is_dir(self) -> bool:
        return not self.text.startswith("http") and any(True for _ in self.service.entries(self.text))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def glob(self, pattern: str) -> Iterator["Url"]:
        return (url for url, _ in self.matches(pattern))

    def matches(self, pattern: str) -> Iterator[tuple["Url", bool]]:
        """As a shell has it, with `**` and without hidden names. Each comes with whether it is a folder."""
        first, _, rest = pattern.partition("/")
        if first == "**":
            yield from self.matches(rest or "*")
        for name, is_folder, _ in self.service.entries(self.text):
            if fnmatch.fnmatchcase(name, first) and (first.startswith(".") or not name.startswith(".")):
                if is_folder and (rest or first == "**"):
                    yield from (self / name).matches(pattern if first == "**" else rest)
                elif not rest and first != "**":
                    yield self / name, is_folder

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BufferedReader(RangeReader(self.service, self.text))

    def read_bytes(self) -> bytes:
        return b"".join(self.service.chunks(self.text))

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket's folders come with their first object."""

    def unlink(self, missing_ok: bool = False) -> None:
        """A missing object is never an error."""
        self.service.delete(self.text)


Place: TypeAlias = Path | Url


def is_url(name: object) -> bool:
    return bool(_URL.match(str(name)))


def place_of(name: str | os.PathLike[str] | Url) -> Place:
    return Url(str(name).rstrip("/")) if is_url(name) or isinstance(name, Url) else Path(name)


def is_within(inner: Place, outer: Place) -> bool:
    """Whether they are one place, or the first is below the second."""
    return f"{inner.resolve()}/".startswith(f"{str(outer.resolve()).rstrip('/')}/")


class _Connections:
    """A service for each scheme and settings. A forked process makes its own, since sockets cannot be shared."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._services: dict[tuple[str | None, ...], tuple[int, Service]] = {}
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def service(self, url: str) -> Service:
        scheme = url.partition("://")[0]
        if scheme not in _SERVICES:
            raise InputError(f"{url}: clipmill reads {', '.join(f'{name}://' for name in _SERVICES)} and local paths.")
        key = (scheme, *map(os.environ.get, _SETTINGS))
        with self._lock:
            if key not in self._services:
                self._services[key] = os.getpid(), _connect(scheme)
            owner, service = self._services[key]
            if owner != os.getpid():
                parents, service = service, service.after_fork()
                service.has_answered = parents.has_answered
                self._services[key] = os.getpid(), service
            return service


def _connect(scheme: str) -> Service:
    name, kind = _SERVICES[scheme].split(".")
    try:
        module = import_module(f"clipmill.storage.{name}")
    except ImportError:
        if scheme not in _EXTRAS:
            raise
        cure = f"Install clipmill with the [{_EXTRAS[scheme]}] extra"
        raise InputError(f"{scheme}:// needs its own library. {cure}.") from None
    return getattr(module, kind)()


_connections = _Connections()
