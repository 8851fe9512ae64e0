"""A run's folder of checkpoints, on disk or in a bucket. Only the job that holds the run's lock may change it.

A sharded checkpoint is many files. On disk they are written in a hidden folder, which is then renamed. A bucket
cannot rename, so there a folder counts only while it has its head, which is written last and deleted first.
"""

import itertools
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from clipmill.checkpoint.checksum import has_seal, have_same_seal, save_sealed
from clipmill.checkpoint.contents import Snapshot
from clipmill.checkpoint.sharded import HEAD, write_moments
from clipmill.distributed import World
from clipmill.errors import ClipmillError
from clipmill.storage.disk import try_link
from clipmill.storage.files import entries_of, on_disk, publish_copy, remove_tree, remove_unfinished
from clipmill.storage.service import Entry
from clipmill.storage.urls import Place, Url
from clipmill.terminal import log

T = TypeVar("T")

LATEST = "epoch_latest.pt"
_LATEST_BESIDE_THEIRS = "step_latest.pt"
BEST = "best.pt"
_STEP = re.compile(r"step_(0|[1-9]\d*)\.pt")
_PARTIAL = ".partial"


def head_of(checkpoint: Place) -> Place:
    """The file with the weights."""
    return checkpoint / HEAD if (checkpoint / HEAD).is_file() else checkpoint


@dataclass(frozen=True)
class CheckpointStore:
    folder: Place
    check_lock: Callable[[], None] = lambda: None  # raises if another job has taken the folder over

    @property
    def is_remote(self) -> bool:
        return isinstance(self.folder, Url)

    @property
    def latest(self) -> Place:
        """The link to the newest weights. It has another name where open_clip has left a file of the usual one."""
        usual, other = self.folder / LATEST, self.folder / _LATEST_BESIDE_THEIRS
        is_taken = any(entry.name == other.name for entry in self._entries()) or (
            self.latest_is_a_copy() and not has_seal(usual) and is_another_programs(usual)
        )
        return other if is_taken else usual

    def path_of(self, step: int) -> Place:
        return self.folder / f"step_{step}.pt"

    def steps(self) -> list[int]:
        """Newest first."""
        matches = (_STEP.fullmatch(entry.name) for entry in self._entries() if not self._is_partial(entry))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def has_been_used(self) -> bool:
        return bool(self.steps()) or any(entry.name == LATEST for entry in self._entries())

    def latest_is_a_copy(self) -> bool:
        latest = self.folder / LATEST
        return latest.is_file() and not (isinstance(latest, Path) and latest.is_symlink())

    def save(self, snapshot: Snapshot, world: World) -> None:
        """Every rank calls this."""
        step, contents, moments = snapshot.step, snapshot.contents, snapshot.sharded_moments
        if moments is None:
            self._write_file(step, world, lambda path: save_sealed(contents, path))
        else:
            self._write_folder(
                step,
                world,
                lambda folder: write_moments(moments, folder, world),
                lambda head, files: save_sealed(contents | {"folder": files}, head),
            )

    def copy_in(self, source: Place, step: int, world: World) -> None:
        """Take over a checkpoint from elsewhere. Every rank calls this, and copies some files of a folder."""
        names = world.on_main(lambda: sorted(e.name for e in entries_of(source)) if source.is_dir() else [])

        def copy_share(folder: Place) -> None:
            with self._writing(step):
                for name in [name for name in names if name != HEAD][world.rank :: world.size]:
                    publish_copy(source / name, folder / name)

        if not names:
            self._write_file(step, world, lambda path: publish_copy(source, path))
        else:
            self._write_folder(
                step,
                world,
                lambda folder: world.on_all(lambda: copy_share(folder)),
                lambda head, _: publish_copy(source / HEAD, head),
            )

    def make_latest(self, step: int) -> None:
        self._link(self.latest.name, self.path_of(step))

    def make_best(self, step: int, elsewhere: Place | None = None) -> None:
        """What `best.pt` names is never pruned. If this store lacks the step, it gets a copy from `elsewhere`."""
        with self._writing(step):
            self.check_lock()
            self._link(BEST, elsewhere or self.path_of(step))

    def best_step(self) -> int | None:
        return next(filter(self._is_best, self.steps()), None)

    def forget_best(self) -> None:
        if self._has_best():
            (self.folder / BEST).unlink()

    def rewind_to(self, step: int) -> None:
        """Later checkpoints, damaged or superseded, are set aside. What killed jobs left unfinished is deleted."""
        for later in self.steps():
            if later > step:
                self.set_aside(later)
        for entry in filter(self._is_partial, self._entries()):
            _clear(self.folder / entry.name)
        remove_unfinished(self.folder)

    def set_aside(self, step: int) -> None:
        path = self.path_of(step)
        if self._is_best(step):
            self.forget_best()
        names = (path.with_name(f"{path.name}.set-aside-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        if isinstance(path, Path):
            path.rename(str(aside))
        else:
            files = [(path / entry.name, aside / entry.name) for entry in entries_of(path)]
            for source, target in files or [(path, aside)]:
                publish_copy(source, target)
            _remove(path)
        log.info(f"renamed {path} to {aside.name}")

    def prune(self, keep: int, is_permanent: Callable[[int], bool]) -> None:
        for step in self.steps()[keep:]:
            if not is_permanent(step) and not self._is_best(step):
                try:
                    _remove(self.path_of(step))
                except OSError as error:  # a job may have the right to write, and not to delete
                    log.warning(f"Cannot delete the old checkpoint {self.path_of(step)}: {error.strerror}.")

    def _link(self, name: str, checkpoint: Place) -> None:
        link, head = self.folder / name, head_of(checkpoint)
        if (
            isinstance(link, Path)
            and checkpoint.parent == self.folder
            and try_link(link, str(Path(str(head)).relative_to(link.parent)))
        ):
            return
        if not have_same_seal(link, head):
            publish_copy(head, link)

    def _has_best(self) -> bool:
        return any(entry.name == BEST for entry in self._entries())

    def _is_best(self, step: int) -> bool:
        best = self.folder / BEST
        return best.is_file() and have_same_seal(best, head_of(self.path_of(step)))

    def _entries(self) -> list[Entry]:
        try:
            return entries_of(self.folder)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not self.is_remote:
                return []
            raise ClipmillError(f"Cannot list {self.folder} ({error.strerror}), so the run cannot continue.") from None

    def _is_partial(self, entry: Entry) -> bool:
        if not self.is_remote:
            return entry.name.startswith(".step_") and entry.name.endswith(_PARTIAL)
        return bool(entry.is_folder and _STEP.fullmatch(entry.name) and not (self.folder / entry.name / HEAD).is_file())

    def _write_file(self, step: int, world: World, write: Callable[[Place], None]) -> None:
        def write_and_link() -> None:
            with self._writing(step):
                self.folder.mkdir(exist_ok=True)
                write(self.path_of(step))
                self.check_lock()
                self.make_latest(step)

        world.on_main(write_and_link)

    def _write_folder(
        self, step: int, world: World, write_parts: Callable[[Place], T], write_head: Callable[[Place, T], None]
    ) -> None:
        path = self.path_of(step)
        partial = _hidden(path) if isinstance(path, Path) else path

        def begin() -> None:
            with self._writing(step):
                partial.mkdir(parents=True, exist_ok=True)

        def commit(_: Place) -> None:
            write_head(partial / HEAD, parts)
            if isinstance(partial, Path):
                partial.rename(str(path))

        world.on_main(begin)
        try:
            with self._writing(step):
                parts = write_parts(partial)
            self._write_file(step, world, commit)
        except ClipmillError:
            if world.is_main and isinstance(partial, Path):  # the disk may be full
                remove_tree(partial)
            raise

    @contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ClipmillError(
                f"Cannot save {self.path_of(step)}: {error.strerror}. Earlier checkpoints are intact: fix the "
                "cause, and the same command continues from the newest."
            ) from None


def is_another_programs(path: Place) -> bool:
    """As opposed to a damaged one of ours. Its pickle is searched, and not loaded."""
    with on_disk(path) as local:
        try:
            with zipfile.ZipFile(local) as archive:
                pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
        except zipfile.BadZipFile:
            return False
    return bool(pickles) and b"clipmill_format" not in pickles[0]


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}{_PARTIAL}")


def _remove(checkpoint: Place) -> None:
    """A folder stops being a checkpoint at once, however long its files take to go."""
    if not checkpoint.is_dir():
        checkpoint.unlink(missing_ok=True)
    elif isinstance(checkpoint, Path):
        _clear(checkpoint.rename(_hidden(checkpoint)))
    else:
        (checkpoint / HEAD).unlink()
        _clear(checkpoint)


def _clear(folder: Place) -> None:
    remove_unfinished(folder)
    remove_tree(folder)
