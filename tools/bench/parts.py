"""The comparisons of `make bench`. Each prints its own rows."""

import multiprocessing
import os
import secrets
import shutil
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import boto3

from tools.bench import end_to_end, in_process, loaders
from tools.bench.crops import CAPTIONS_THAT_FILL_THE_CONTEXT, ensure_shards
from tools.bench.end_to_end import Job
from tools.bench.speed_table import ROWS, job_of
from tools.s3_server import s3_server

SIDES = ("open_clip", "clipmill")
_LOSS_WIDTH = 512


@dataclass(frozen=True)
class Bench:
    job: Job
    rounds: int
    folder: Path
    rows: Sequence[str] = ()  # of the speed table

    def end_to_end(self) -> None:
        self._compare_rates("end to end", self.job)

    def step(self) -> None:
        rows = [("the step alone, samples/s", True), ("  % of the matrix-product rate", True), ("  peak MiB", False)]
        self._compare(lambda side: in_fresh_process(in_process.step_cost, side, self.job, 4), *rows)

    def loss(self) -> None:
        for loss in ("clip", "siglip"):
            rows = (f"{loss} loss at 16,384 x {_LOSS_WIDTH}, ms", False), ("  added MiB", False)
            self._compare(partial(self._loss_cost, loss, 16384), *rows)

    def table(self) -> None:
        for name in self.rows:
            job = job_of(ROWS[name], self.job, self.folder)
            self._compare_rates(f"{name}, {job.micro_batches} x {job.batch_size}", job)

    def input(self) -> None:
        job = self._negligible
        self._compare_rates("a negligible model, one process", job)
        job = replace(job, device="cpu", compiled=False)
        self._compare(lambda side: (loaders.samples_per_cpu_second(side, job),), ("  the loader, samples/CPU s", True))

    def bucket(self) -> None:
        if not shutil.which("minio"):
            print("from MinIO: not run, because `minio` is not on the PATH (make .minio/bin/minio)")
            return
        local = replace(self._negligible, own_flags=("--read-run=32", "--data-order=indexed"))
        shards, keys = (
            Path(local.shards),
            dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], secrets.token_hex()),
        )
        with (
            mock.patch.dict(os.environ, keys, AWS_EC2_METADATA_DISABLED="true"),
            tempfile.TemporaryDirectory(dir=self.folder) as scratch,
            s3_server("minio", Path(scratch)) as endpoint,
        ):
            os.environ["AWS_ENDPOINT_URL_S3"] = endpoint
            client = boto3.client("s3", endpoint_url=endpoint)
            client.create_bucket(Bucket="bench")
            for shard in shards.parent.glob("*.tar"):
                client.upload_file(str(shard), "bench", shard.name)
            jobs = dict(zip(SIDES, (local, replace(local, shards=f"s3://bench/{shards.name}")), strict=True))
            row = "  clipmill from disk, and from MinIO", True
            self._compare(lambda side: (end_to_end.samples_per_second("clipmill", jobs[side]),), row)

    def memory(self) -> None:
        job = replace(self.job, batch_size=2 * self.job.batch_size)
        row = f"a step at batch {job.batch_size}, peak MiB", False
        self._compare(lambda side: in_fresh_process(in_process.step_cost, side, job, 1)[2:], row)

    def large_loss(self) -> None:
        for loss in ("clip", "siglip"):  # the peer would need about 100 GiB
            milliseconds, memory = self._loss_cost(loss, 65536, "clipmill")
            print(f"{f'{loss} loss at 65,536, added MiB':<61}{memory:>11,.2f}   in {milliseconds:,.0f} ms", flush=True)

    def long_captions(self) -> None:
        shards = ensure_shards(self.folder / "long-captions", CAPTIONS_THAT_FILL_THE_CONTEXT)
        self._compare_rates("captions that fill the context", replace(self._brief, shards=shards))

    @property
    def _brief(self) -> Job:
        """On a CPU, where a step takes many seconds."""
        return replace(self.job, timed_lines=3) if self.job.device == "cpu" else self.job

    @property
    def _negligible(self) -> Job:
        model = f"local-dir:{Path(__file__).parent / 'negligible'}"
        return replace(self.job, model=model, batch_size=64, workers=0, steps_between_lines=16, timed_lines=4)

    def _loss_cost(self, loss: str, batch_size: int, side: str) -> tuple[float, float]:
        seconds, memory = in_fresh_process(in_process.loss_cost, side, loss, self.job.device, batch_size, _LOSS_WIDTH)
        return 1000 * seconds, memory

    def _compare_rates(self, label: str, job: Job) -> None:
        row = f"{label}, samples/s", True
        if job.device == "cuda":  # which need not have room for both
            self._compare(lambda side: (end_to_end.samples_per_second(side, job),), row)
            return
        with ExitStack() as stack:
            launches = {side: stack.enter_context(end_to_end.launched(side, job)) for side in SIDES}
            self._compare(lambda side: (launches[side].samples_per_second(),), row)

    def _compare(self, measure: Callable[[str], tuple[float, ...]], *rows: tuple[str, bool]) -> None:
        """Print a row for each number that `measure` returns; each row has a label, and says if more is better."""
        results = [[measure(side) for side in SIDES] for _ in range(self.rounds)]
        for column, (label, more_is_better) in enumerate(rows):
            pairs = [(theirs[column], ours[column]) for theirs, ours in results]
            ratios = [ours / theirs if more_is_better else theirs / ours for theirs, ours in pairs]
            theirs, ours = (statistics.median(values) for values in zip(*pairs, strict=True))
            each = " ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"{label:<50}{theirs:>11,.2f}{ours:>11,.2f}{statistics.median(ratios):>8.2f}x   ({each})", flush=True)


USUAL_PARTS = ("end-to-end", "step", "loss")
PARTS = (*USUAL_PARTS, "table", "input", "bucket", "memory", "long-captions", "large-loss")


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()
