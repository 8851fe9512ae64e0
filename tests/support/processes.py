"""Real processes and ranks, forked from a server that has already paid for importing torch."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from pathlib import Path

from tools.s3_server import free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["clipmill.run.trainer", "pytest", "tests.support.warm"])


class Job:
    """`function(*arguments)` in each of `ranks` processes, under torchrun's variables if `ranks` is given."""

    def __init__(self, function, *arguments, ranks=None):
        self._scratch = tempfile.TemporaryDirectory()
        self._files = [Path(self._scratch.name, str(rank)) for rank in range(ranks or 1)]
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = []
        for rank, stem in enumerate(self._files):
            own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"} if ranks else {}
            process = _CONTEXT.Process(target=_child, args=(function, arguments, os.environ | own, stem))
            process.start()
            self.processes.append(process)

    @property
    def stderr(self):
        return self._read(".err")

    @property
    def stdout(self):
        return self._read(".out")

    def wait(self, seconds=240):
        """The exit code of each rank."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        self.kill()
        assert None not in codes, f"the job hung:\n{self.stderr}"
        return codes

    def results(self):
        assert not any(self.wait()), self.stderr
        return [pickle.loads(stem.with_suffix(".result").read_bytes()) for stem in self._files]

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.stderr
            assert all(p.is_alive() for p in self.processes), self.stderr
            time.sleep(0.01)

    def signal_group(self, number, rank=0):
        """As a terminal and torchrun do: the rank and its loader workers all get it."""
        os.killpg(self.processes[rank].pid, number)

    def kill(self):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGKILL)
            process.join()

    def _read(self, suffix):
        return "".join(path.read_text() for stem in self._files if (path := stem.with_suffix(suffix)).exists())


def on_ranks(ranks, function, *arguments):
    return Job(function, *arguments, ranks=ranks).results()


def children_of(pid):
    return [int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in _words(task / "children")]


def is_running(pid):
    status = _words(Path(f"/proc/{pid}/stat"))
    return bool(status) and status[2] != "Z"


def _words(path):
    try:
        return path.read_text().split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def _child(function, arguments, environment, stem):
    os.setsid()
    os.environ.update(environment)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(stem.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    stem.with_suffix(".result").write_bytes(pickle.dumps(function(*arguments)))
    sys.stdout.flush()
