"""Launching training jobs, and reading what they left."""

import json
import shutil
import sys

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import clipmill
from clipmill.cli import main
from tests.support.processes import Job


class Runs:
    def __init__(self, output_dir, model, shards):
        self.output_dir = output_dir
        self.options = {
            "model": model,
            "train_data": shards,
            "output_dir": output_dir,
            "global_batch_size": 12,
            "max_steps": 8,
            "lr": 1e-3,
            "warmup": 2,
            "precision": "fp32",
            "device": "cpu",
            "workers": 0,
            "log_every_n_steps": 1,
            "report_to": "none",
        }
        self._jobs = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for job in self._jobs:
            job.kill()

    def train(self, name="run", callback=None, **options):
        """In this process."""
        return clipmill.train(self.options | {"name": name} | options, callback=callback)

    def words(self, name="run", **options):
        words = ["train"]
        for key, value in (self.options | {"name": name} | options).items():
            if value is not None:
                words += [f"--{key}"] if value is True else [f"--{key}", str(value)]
        return words

    def start(self, name="run", ranks=None, before=None, **options):
        """The command line in other processes, each of which first calls `before`."""
        self._jobs.append(Job(command, self.words(name, **options), before, ranks=ranks))
        return self._jobs[-1]

    def finish(self, name="run", ranks=None, **options):
        job = self.start(name, ranks, **options)
        assert not any(job.wait()), job.stderr
        return job

    def download(self, bucket, name="run"):
        """Put a run from the top of a bucket where the methods below look."""
        shutil.rmtree(self.output_dir / name, ignore_errors=True)
        return bucket.download(name, self.output_dir / name)

    def lines(self, name="run", file="metrics.jsonl"):
        path = self.output_dir / name / file
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def series(self, name="run", key="loss"):
        pairs = [(line["step"], line[key]) for line in self.lines(name) if key in line]
        assert len(dict(pairs)) == len(pairs), f"a step appears twice: {pairs}"
        return dict(pairs)

    def checkpoints(self, name="run"):
        return self.output_dir / name / "checkpoints"

    def saved_steps(self, name="run"):
        return sorted(int(path.stem.removeprefix("step_")) for path in self.checkpoints(name).glob("step_*.pt"))

    def latest(self, name="run"):
        return torch.load(self.checkpoints(name) / "epoch_latest.pt", weights_only=True)

    def moments(self, name="run", step=None):
        """Of the newest checkpoint, by default. A folder is read by torch's own converter."""
        path = self.checkpoints(name) / (f"step_{step}.pt" if step else "epoch_latest.pt")
        stored = {"step": step} if path.is_dir() else torch.load(path, weights_only=True)
        if "optimizer_state" in stored:
            return stored["optimizer_state"]
        dcp_to_torch_save(self.checkpoints(name) / f"step_{stored['step']}.pt", self.output_dir / "moments.pt")
        moments = {}
        for key, moment in torch.load(self.output_dir / "moments.pt", weights_only=True).items():
            parameter, kind = key.split("/")
            moments.setdefault(parameter, {})[kind] = moment
        return moments

    def assert_same_bits(self, first, second):
        ours, theirs = self.latest(first), self.latest(second)
        assert ours["step"] == theirs["step"]
        for part in ("state_dict", "guard"):
            torch.testing.assert_close(ours[part], theirs[part], rtol=0, atol=0)
        torch.testing.assert_close(self.moments(first), self.moments(second), rtol=0, atol=0)
        assert self.series(first) == self.series(second)


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def command(words, before=None):
    if before:
        before()
    sys.exit(main(list(map(str, words))))
