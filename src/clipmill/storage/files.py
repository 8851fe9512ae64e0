"""Reading, listing and publishing files, wherever they are."""

import contextlib
import io
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from clipmill.liveness import note_progress
from clipmill.parallel import map_in_threads
from clipmill.storage import disk
from clipmill.storage.readers import ChunkReader
from clipmill.storage.service import REQUESTS_IN_FLIGHT, Entry, Status
from clipmill.storage.urls import Place, Url, is_url, place_of

_DOWNLOAD_PART = 1 << 24
_WORTH_A_LISTING = 8


def user_cache() -> Path:
    """The folder for what is worth keeping between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "clipmill").absolute()


def threads_for(name: str | Place) -> int:
    """How many reads or writes to make at once."""
    return REQUESTS_IN_FLIGHT if is_url(name) else 1


def status_of(name: str | Place) -> Status:
    if is_url(name):
        return Url(str(name)).service.status(str(name))
    status = os.stat(str(name))
    return Status(status.st_size, status.st_mtime_ns)


def statuses_of(names: Sequence[str]) -> list[Status | OSError]:
    """In a bucket, one request covers a thousand neighbours."""
    listed: dict[str, Status] = {}
    for folder, group in itertools.groupby(sorted(filter(is_url, names)), os.path.dirname):
        own = [os.path.basename(name) for name in group]
        with contextlib.suppress(OSError):  # reading may be allowed where listing is not
            found = Url(folder).service.entries(folder, after=own[0][:-1]) if len(own) >= _WORTH_A_LISTING else ()
            for entry in itertools.islice(found, 100 * len(own)):
                if entry.status:
                    listed[f"{folder}/{entry.name}"] = entry.status
                    if entry.name >= own[-1]:
                        break

    def status_or_error(name: str) -> Status | OSError:
        try:
            return listed.get(name) or status_of(name)
        except OSError as error:
            return error

    threads = REQUESTS_IN_FLIGHT if any(is_url(name) and name not in listed for name in names) else 1
    return list(map_in_threads(status_or_error, names, threads))


def entries_of(folder: str | Place) -> list[Entry]:
    """Sorted by name. A bucket has no missing folders, only empty ones."""
    if is_url(folder):
        return sorted(Url(str(folder)).service.entries(str(folder)), key=lambda entry: entry.name)
    return sorted((Entry(entry.name, entry.is_dir()) for entry in os.scandir(str(folder))), key=lambda e: e.name)


def read_ranges(name: str | Place, ranges: Iterable[tuple[int, int]], like: Status | None = None) -> list[bytes]:
    """The bytes of each (start, end); a range past the end of the file comes back short.

    A remote object that is no longer `like` it was raises `ChangedError`.
    """
    if not is_url(name):
        return disk.read_ranges(str(name), ranges)
    service, spans = Url(str(name)).service, list(ranges)
    parts = map_in_threads(
        lambda span: b"".join(service.chunks(str(name), *span, like)), spans, min(len(spans), REQUESTS_IN_FLIGHT)
    )
    return list(parts)


def read_small(name: str | Place) -> bytes:
    """One of many small files."""
    return Url(str(name)).service.read_small(str(name)) if is_url(name) else Path(str(name)).read_bytes()


def open_stream(name: str | Place, like: Status | None = None) -> io.BufferedReader:
    """To read from start to end, which takes one request."""
    if is_url(name):
        return io.BufferedReader(ChunkReader(Url(str(name)).service.chunks(str(name), like=like)))
    return open(str(name), "rb")


def publish(path: Place) -> contextlib.AbstractContextManager[BinaryIO]:
    """A file to write, without seeking, that takes the name `path` only once all of it is stored."""
    return path.service.upload(path.text) if isinstance(path, Url) else disk.publish(path)


def publish_text(path: Place, text: str) -> None:
    with publish(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def publish_copy(source: Place, target: Place) -> None:
    """Between any two places. The target's folder must exist."""
    if isinstance(source, Url) and isinstance(target, Url) and source.service is target.service:
        source.service.copy(source.text, target.text)
        return
    with publish(target) as copy:
        if isinstance(source, Url):
            status = status_of(source)
            spans = [(start, start + _DOWNLOAD_PART) for start in range(0, status.size, _DOWNLOAD_PART)]
            for [part] in map_in_threads(lambda span: read_ranges(source, [span], status), spans, 4):
                copy.write(part)
        else:
            with source.open("rb") as file:
                while part := file.read(1 << 20):
                    copy.write(part)
                    note_progress()


def publish_link(path: Place, target: Place) -> None:
    """Make `path` a link to `target` in the same folder, or a copy where links do not exist."""
    if not (isinstance(path, Path) and disk.try_link(path, target.name)):
        publish_copy(target, path)


@contextlib.contextmanager
def on_disk(name: str | Place) -> Iterator[Path]:
    """The file itself, or a temporary copy of a remote one. What is mapped from that outlives the context."""
    source = place_of(name)
    if isinstance(source, Path):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="clipmill-") as scratch:
        publish_copy(source, Path(scratch, source.name))
        yield Path(scratch, source.name)


def remove_tree(folder: Place) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
        return

    def remove(entry: Entry) -> None:
        if entry.is_folder:
            remove_tree(folder / entry.name)
        else:
            (folder / entry.name).unlink()

    list(map_in_threads(remove, entries_of(folder), REQUESTS_IN_FLIGHT))


def remove_unfinished(folder: Place) -> None:
    """Delete what killed writers left directly in the folder. The caller must be its only writer."""
    if isinstance(folder, Url):
        folder.service.drop_unfinished_uploads(folder.text)
    else:
        disk.remove_unfinished(folder)
