"""Each trainer's own command line, timed from outside by the arrival of its log lines."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

_STEP_LINE = re.compile(r"^step \d+/|Train Epoch: ")
_ENOUGH_SAMPLES = 10_000_000
_COMMANDS = {
    "clipmill": ["clipmill", "train"],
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


def samples_per_second(side: str, job: Job) -> float:
    """The steady rate: start-up and the first steps are left out, and the run is ended before it saves."""
    program, flags = ("clipmill", job.own_flags) if side == "clipmill" else (job.peer, job.peer_flags)
    words = [*_COMMANDS[program], *job.flags(), *flags]
    environment = with_peer_packages(job.peer_packages) if program == "open_clip" else dict(os.environ)
    with tempfile.TemporaryDirectory() as logs:
        command = [sys.executable, "-u", "-m", *words, f"--logs={logs}"]
        arrivals = _time_step_lines(command, environment, job.warm_up_lines + job.timed_lines)
    samples = job.timed_lines * job.steps_between_lines * job.batch_size * job.micro_batches
    return samples / (arrivals[-1] - arrivals[job.warm_up_lines - 1])


def _time_step_lines(command: list[str], environment: dict[str, str], count: int) -> list[float]:
    arrivals, output = [], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, process_group=0, **pipes) as job:  # type: ignore[call-overload]
        try:
            for line in job.stdout:
                output.append(line)
                if _STEP_LINE.search(line):
                    arrivals.append(time.perf_counter())
                if len(arrivals) == count:
                    return arrivals
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    sys.exit(f"{' '.join(command)} failed:\n{''.join(output[-30:])}")
