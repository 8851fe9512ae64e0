"""Each trainer's own command line, timed from outside by the arrival of its log lines."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_STEP_LINE = re.compile(r"^step \d+/|Train Epoch: ")
_ENOUGH_SAMPLES = 10_000_000
_COMMANDS = {
    "clipmill": ["clipmill", "train", "--save-every-minutes=0"],
    "transformers": ["tools.bench.transformers_loop"],
    "open_clip": [
        *("open_clip_train.main", "--dataset-resampled", f"--log-metric-every-n-steps={_ENOUGH_SAMPLES}"),
        *("--opt-kwargs", "fused=True"),
    ],
}


@dataclass(frozen=True)
class Job:
    shards: str
    model: str
    device: str
    precision: str
    batch_size: int  # of a micro-batch
    workers: int
    steps_between_lines: int
    timed_lines: int
    compiled: bool
    peer_packages: str
    warm_up_lines: int = 2
    micro_batches: int = 1
    own_flags: tuple[str, ...] = ()
    peer_flags: tuple[str, ...] = ()
    peer: str = "open_clip"  # or transformers, or clipmill without `own_flags`

    def flags(self) -> list[str]:
        flags = {
            "model": self.model,
            "train-data": self.shards,
            "device": self.device,
            "precision": self.precision,
            "batch-size": self.batch_size,
            "accum-freq": self.micro_batches,
            "workers": self.workers,
            "epochs": 1,
            "train-num-samples": _ENOUGH_SAMPLES,
            "warmup": 500,
            "log-every-n-steps": self.steps_between_lines,
        }
        return [f"--{name}={value}" for name, value in flags.items()] + (["--torchcompile"] if self.compiled else [])


def with_peer_packages(folder: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))}


class Launch:
    """A trainer that runs only while it is being timed."""

    def __init__(self, process: subprocess.Popen[str], job: Job) -> None:
        self._process, self._job = process, job
        self._output: list[str] = []

    def samples_per_second(self) -> float:
        job = self._job
        samples = job.timed_lines * job.steps_between_lines * job.batch_size * job.micro_batches
        return samples / self.run_for(job.timed_lines)

    def run_for(self, lines: int) -> float:
        """Returns the seconds. Its loader's workers are stopped with it, so their time counts too."""
        assert self._process.stdout
        start = time.perf_counter()
        os.killpg(self._process.pid, signal.SIGCONT)
        for line in self._process.stdout:
            self._output.append(line)
            if _STEP_LINE.search(line):
                lines -= 1
            if not lines:
                os.killpg(self._process.pid, signal.SIGSTOP)
                return time.perf_counter() - start
        sys.exit(f"{self._process.args!r} failed:\n{''.join(self._output[-30:])}")


@contextmanager
def launched(side: str, job: Job) -> Iterator[Launch]:
    """Past its start-up and its first steps. It is ended before it saves."""
    program, flags = ("clipmill", job.own_flags) if side == "clipmill" else (job.peer, job.peer_flags)
    environment = with_peer_packages(job.peer_packages) if program == "open_clip" else dict(os.environ)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the trainer would outlive the benchmark
    with tempfile.TemporaryDirectory() as logs:
        command = [sys.executable, "-u", "-m", *_COMMANDS[program], *job.flags(), *flags, f"--logs={logs}"]
        with subprocess.Popen(
            command, env=environment, text=True, process_group=0, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            try:
                launch = Launch(process, job)
                launch.run_for(job.warm_up_lines)
                yield launch
            finally:
                os.killpg(process.pid, signal.SIGKILL)


def samples_per_second(side: str, job: Job) -> float:
    with launched(side, job) as launch:
        return launch.samples_per_second()
