"""The main rank's hold on a run folder.

Logs and other small files are written on disk: in the run folder, or in a temporary one if that is in a bucket.
Whatever is put there is copied to the bucket, or to the mirror.
"""

import logging
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from clipmill.checkpoint.checksum import have_same_seal
from clipmill.checkpoint.contents import Checkpoint
from clipmill.checkpoint.discovery import ALONE, damage_in
from clipmill.checkpoint.store import CheckpointStore, head_of
from clipmill.errors import ClipmillError, InputError
from clipmill.run.folder import RunFolder
from clipmill.scores import PREFIX, best_of
from clipmill.storage.files import entries_of, publish_copy, remove_unfinished, status_of
from clipmill.storage.journal import DAMAGED, METRICS, Journal
from clipmill.storage.lock import exclusive_use
from clipmill.storage.service import Status
from clipmill.storage.urls import Place
from clipmill.terminal import LineFormatter, log


class Workspace:
    def __init__(self, folder: RunFolder, path: Path, lock_checks: Sequence[Callable[[], None]]) -> None:
        self.path = path
        self.metrics, self.damaged = Journal(path / METRICS), Journal(path / DAMAGED)
        self.stores = [replace(s, check_lock=check) for s, check in zip(folder.stores, lock_checks, strict=True)]
        self.remote: Place | None = None if folder.homes[-1] == path else folder.homes[-1]
        self._folder = folder
        self._copied: dict[Path, Status] = {}
        self._copying = threading.Lock()

    def fetch_files(self) -> None:
        """Take over the remote files that are missing here, or all if the run has gone further there."""
        if self.remote is None:
            return
        here, there = (max(store.steps(), default=-1) for store in (self.stores[0], self.stores[-1]))
        with _explained(f"read {self.remote}"):
            # A line has timings, so only copies of one run have the same.
            ours, theirs = (next(Journal(home / METRICS).entries(), None) for home in (self.path, self.remote))
            if ours and theirs and ours != theirs and max(ours["step"], theirs["step"]) <= min(here, there):
                raise InputError(f"{self.remote} holds another run than {self.path}. Give another --remote-sync.")
            for entry in entries_of(self.remote):
                file = self.path / entry.name
                if not entry.is_folder and not entry.name.startswith(".") and (there > here or not file.exists()):
                    publish_copy(self.remote / entry.name, file)
                    self._copied[file] = status_of(file)

    def copy_files(self) -> None:
        """Copy what has changed to the remote folder. Any thread may call this."""
        if self.remote is None:
            return
        with self._copying, _explained(f"write to {self.remote}"):
            self.stores[-1].check_lock()
            for file in sorted([*self.path.iterdir(), *self.path.glob("tensorboard/*")]):
                if not file.name.startswith(".") and file.is_file() and self._copied.get(file) != status_of(file):
                    status, target = status_of(file), self.remote / file.relative_to(self.path).as_posix()
                    target.parent.mkdir(exist_ok=True)
                    publish_copy(file, target)
                    self._copied[file] = status

    def rewind_to(self, checkpoint: Checkpoint | None) -> None:
        """Leave the run as it was at the checkpoint, or before it began."""
        step = checkpoint.step if checkpoint else -1
        with _explained(f"write to {self._folder.path}"):
            for store in reversed(self.stores):  # or a kill in between would leave the mirror ahead
                remove_unfinished(store.folder.parent)
                store.rewind_to(step)
            self.metrics.rewind_to(step)
            self.damaged.rewind_to(step)
        self.complete(checkpoint)

    def complete(self, checkpoint: Checkpoint | None) -> None:
        """If this is the run's newest checkpoint, do what its save left undone: the mirror, and `epoch_latest.pt`."""
        if checkpoint is None or not self._folder.holds(checkpoint.path):
            return
        step, steps = checkpoint.step, [store.steps() for store in self.stores]
        if any(saved and saved[0] > step for saved in steps):
            return
        self.copy_files()
        for store, saved in zip(self.stores, steps, strict=True):
            with _explained(f"write to {store.folder}"):
                if step in saved and _has_copy(store, checkpoint):
                    store.make_latest(step)
                    continue
                if step in saved:
                    store.set_aside(step)
                store.rewind_to(step)
                store.copy_in(checkpoint.local.path, step, ALONE)

    def restore_best(self, metric: str) -> tuple[int, float] | None:
        """Make `best.pt` the best of the checkpoints that there are, and return its step and score.

        A kill, a step back or another metric may have left it elsewhere.
        """
        saved = [store.steps() for store in self.stores]
        lines = (line for line in self.metrics.entries() if any(line["step"] in steps for steps in saved))
        best = best_of(metric, ((line["step"], line.get(PREFIX + metric)) for line in lines))
        holders = [store for store, steps in zip(self.stores, saved, strict=True) if best and best[0] in steps]
        for store in self.stores:
            with _explained(f"write to {store.folder}"):
                if best is None:
                    store.forget_best()
                else:
                    store.make_best(best[0], None if store in holders else holders[0].path_of(best[0]))
        return best


@contextmanager
def occupy(folder: RunFolder, seconds_between_copies: float) -> Iterator[Workspace]:
    with ExitStack() as held:
        checks = [held.enter_context(exclusive_use(home)) for home in folder.homes]
        path = folder.path
        if not isinstance(path, Path):
            path = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="clipmill-")))
        workspace = Workspace(folder, path, checks)
        workspace.fetch_files()
        if workspace.remote:
            held.enter_context(_copying_regularly(workspace, seconds_between_copies))
        is_open_clips = (path / "params.txt").is_file()  # and so is out.log
        held.enter_context(_logging_to(path / ("clipmill.log" if is_open_clips else "out.log")))
        yield workspace


def _has_copy(store: CheckpointStore, checkpoint: Checkpoint) -> bool:
    path = store.path_of(checkpoint.step)
    if path.resolve() == checkpoint.path.resolve():
        return True
    is_same = have_same_seal(head_of(path), head_of(checkpoint.local.path))
    return is_same and not (isinstance(path, Path) and damage_in(path))


@contextmanager
def _copying_regularly(workspace: Workspace, seconds: float) -> Iterator[None]:
    over = threading.Event()

    def keep_copying() -> None:
        while not over.wait(seconds):
            try:
                workspace.copy_files()
            except ClipmillError as error:  # the next save ends the run, if this lasts
                log.warning(str(error))

    threading.Thread(target=keep_copying, daemon=True).start()
    try:
        yield
    except Exception:
        with suppress(ClipmillError):  # the first error is the one to report
            workspace.copy_files()
        raise
    finally:
        over.set()
    workspace.copy_files()


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """A scheduler can drop a dying job's standard error."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(LineFormatter("%(asctime)s"))
    log.addHandler(handler)
    try:
        yield
    except ClipmillError as error:
        handler.handle(logging.makeLogRecord({"msg": f"error: {error}"}))
        raise
    finally:
        log.removeHandler(handler)
        handler.close()


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClipmillError(f"Cannot {action}: {error.strerror}. Fix that, and the same command continues.") from None
