"""Bringing a checkpoint from a bucket to the disk of each node, once."""

import shutil
import socket
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clipmill.distributed import World
from clipmill.errors import ClipmillError
from clipmill.parallel import map_in_threads
from clipmill.storage.files import entries_of, publish_copy
from clipmill.storage.urls import Place, Url

_FILES_AT_ONCE = 4


class LocalCopy:
    """A file or folder on this node. One rank is its keeper, which checks it, and deletes it if it was downloaded."""

    def __init__(self, path: Path, *, is_keeper: bool, scratch: Path | None = None) -> None:
        self.path = path
        self.is_keeper = is_keeper
        self._delete = weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True) if scratch else None

    def release(self) -> None:
        """Tensors that are mapped from it stay valid."""
        if self._delete:
            self._delete()


def fetch(place: Place, world: World) -> LocalCopy:
    """Every rank calls this. What is on disk stays where it is."""
    if isinstance(place, Path):
        return LocalCopy(place, is_keeper=world.is_main)
    nodes = world.gather((socket.gethostname(), tempfile.gettempdir()))
    keeper = nodes.index(nodes[world.rank])
    kept: list[LocalCopy] = []

    def download() -> Path | None:
        if world.rank != keeper:
            return None
        with reading(
            place, f"Check it, and the free space in {tempfile.gettempdir()} (set TMPDIR to use another folder)"
        ):
            scratch = Path(tempfile.mkdtemp(prefix="clipmill-"))
            kept.append(LocalCopy(scratch / place.name, is_keeper=True, scratch=scratch))
            _download(place, kept[0].path)
        return kept[0].path

    path = world.on_all(download)[keeper]
    assert path
    return kept[0] if kept else LocalCopy(path, is_keeper=False)


@contextmanager
def reading(place: Place, cure: str = "Try again, or move it away") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClipmillError(f"Cannot read {place}: {error.strerror}. {cure}.") from None


def _download(source: Url, target: Path) -> None:
    if source.is_file():
        publish_copy(source, target)
        return
    target.mkdir()
    names = [entry.name for entry in entries_of(source) if not entry.is_folder]
    list(map_in_threads(lambda name: publish_copy(source / name, target / name), names, _FILES_AT_ONCE))
