"""Work that all ranks do together in a thread each, while training goes on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch.distributed as dist

from clipmill.distributed import World, new_host_group
from clipmill.errors import ClipmillError, first_line
from clipmill.terminal import log

THREAD_NAME = "clipmill-saving"


class Background:
    def __init__(self, world: World, own_world: World) -> None:
        self._world = world
        self._own_world = own_world
        self._thread: threading.Thread | None = None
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
        while self._thread:
            outcomes = self._world.gather((self.wait(0.5), self.failure))
            if failure := next((failure for _, failure in outcomes if failure), None):
                raise failure
            if all(is_over for is_over, _ in outcomes):
                self._thread = None

    def wait(self, seconds: float | None) -> bool:
        """Whether this rank's job is over."""
        if self._thread:
            self._thread.join(seconds)
        return not (self._thread and self._thread.is_alive())

    def _run(self, job: Callable[[World], None]) -> None:
        try:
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
        background.wait(patience)
        if background.failure and str(background.failure) != str(error):
            log.warning(str(background.failure))
        raise
    background.finish()
    if group is not None:
        dist.destroy_process_group(group)
