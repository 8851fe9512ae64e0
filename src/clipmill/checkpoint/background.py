"""Work that all ranks do together in a thread each, while training goes on."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch.distributed as dist

from clipmill.distributed import World, new_host_group
from clipmill.errors import ClipmillError, first_line
from clipmill.liveness import Counter, counted_in, note_progress
from clipmill.terminal import log

THREAD_NAME = "clipmill-saving"
_STAGE = "saving a checkpoint"
_POLL_SECONDS = 0.5


class Background:
    def __init__(self, world: World, own_world: World) -> None:
        self._world = world
        self._own_world = own_world
        self._thread: threading.Thread | None = None
        self._progress, self._progress_seen = Counter(), 0
        self.failure: ClipmillError | None = None

    @property
    def has_failed(self) -> bool:
        return self.failure is not None

    def start(self, job: Callable[[World], None]) -> None:
        """The job gets the ranks in a group of their own, whose collectives cannot cross those of training."""
        self._thread = threading.Thread(target=self._run, args=[job], name=THREAD_NAME, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Every rank calls this. They wait in rounds, since one rank's failure can leave the others' jobs stuck."""
        with self._world.timed(_STAGE, polls=True):
            while self._thread:
                outcomes = self._world.gather((self.wait(_POLL_SECONDS), self.failure))
                if failure := next((failure for _, failure in outcomes if failure), None):
                    raise failure
                if all(is_over for is_over, _ in outcomes):
                    self._thread = None

    def wait(self, seconds: float | None) -> bool:
        """Whether this rank's job is over."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while self._thread and self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(_POLL_SECONDS)
            if self._progress.value != self._progress_seen:
                self._progress_seen = self._progress.value
                note_progress()
        return not (self._thread and self._thread.is_alive())

    def _run(self, job: Callable[[World], None]) -> None:
        try:
            with counted_in(self._progress):
                job(self._own_world)
        except ClipmillError as error:
            self.failure = error
        except BaseException as error:  # nothing may pass for a finished save
            self.failure = ClipmillError(
                f"Saving failed on rank {self._world.rank} ({type(error).__name__}: {first_line(error)}). "
                "Earlier checkpoints are intact, and the same command continues from the newest."
            )


@contextmanager
def open_background(world: World, patience: float | None) -> Iterator[Background]:
    """After an error, a job that is under way gets `patience` seconds to end, since other ranks may be gone."""
    group = new_host_group() if world.is_distributed else None
    background = Background(world, replace(world, host_group=group))
    try:
        yield background
    except Exception as error:  # a second Ctrl-C does not wait
        with world.timed(_STAGE):
            background.wait(patience)
        if background.failure and str(background.failure) != str(error):
            log.warning(str(background.failure))
        raise
    background.finish()
    if group is not None:
        dist.destroy_process_group(group)
