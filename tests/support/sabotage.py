"""Faults to plant in a job's processes before it starts."""

import itertools
import os
import resource
import signal
import tempfile
import threading

from clipmill.checkpoint import background, checksum
from clipmill.data.loader import StepLoader
from clipmill.engine.update import Update
from clipmill.errors import ClipmillError
from clipmill.recipes.contrastive.recipe import Contrastive


def before_steps(action):
    """Call `action(step, micro_batches)` before each update; steps count from 1."""
    update = Update.__call__

    def watched(self, micro_batches, step, lr):
        action(step + 1, micro_batches)
        return update(self, micro_batches, step, lr)

    Update.__call__ = watched


def let_saves_finish():
    for thread in threading.enumerate():
        if thread.name == background.THREAD_NAME:
            thread.join()


def die_in_step(step):
    """Once the checkpoints of earlier steps are complete."""

    def die(now, _):
        if now == step:
            let_saves_finish()
            os.kill(os.getpid(), signal.SIGKILL)

    before_steps(die)


def die_while_saving(step):
    """Part of the way through a file of the checkpoint of `step`, on disk."""
    write = checksum.HashingWriter.write

    def dying_write(self, data):
        if f"step_{step}.pt" in self._file.name and self.tell() > 100_000:
            os.kill(os.getpid(), signal.SIGKILL)
        return write(self, data)

    checksum.HashingWriter.write = dying_write


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))


def live_on_nodes(folder, ranks_a_node):
    """Each node has a temporary folder of its own."""
    tempfile.tempdir = str(folder / str(int(os.environ["RANK"]) // ranks_a_node))
    os.makedirs(tempfile.tempdir, exist_ok=True)


def poison(steps, rank=0):
    """Make one rank's images NaN in some steps."""

    def spoil(step, micro_batches):
        if step in steps and int(os.environ.get("RANK", 0)) == rank:
            micro_batches[0]["images"] = micro_batches[0]["images"] * float("nan")

    before_steps(spoil)


def fail_to_read(step, rank):
    load = StepLoader.load

    def failing_load(self, job):
        if job[0] + 1 == step and int(os.environ["RANK"]) == rank:
            raise ClipmillError("the disk is gone")
        return load(self, job)

    StepLoader.load = failing_load


def corrupt_weights():
    Contrastive.after_update = lambda self: self.towers.model.token_embedding.weight[7].fill_(float("inf"))


def die_at_rename(count):
    """Just before the `count`th file would get its name."""
    renames, replace = itertools.count(1), os.replace

    def dying_replace(*paths):
        if next(renames) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)

    os.replace = dying_replace
