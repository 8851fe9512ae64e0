"""Streaming from a bucket: python -m tools.bench.bucket --help

The bucket is MinIO's, behind a proxy that counts requests and refuses writes. No two ranks share a cache folder.
"""

import argparse
import io
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import boto3
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
import xxhash
from PIL import Image

from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Batch
from clipmill.data.lane_sampler import LaneSampler
from clipmill.data.loader import StepLoader
from clipmill.data.order_options import USUAL_BLOCK, usual_lanes, with_chosen_order
from clipmill.data.training_data import open_training_data
from clipmill.distributed import join_world, split_evenly
from clipmill.options.base import RawOptions
from clipmill.parallel import map_in_order, map_in_threads
from clipmill.shards.subsets import from_hex, save_subset
from clipmill.shards.writer import write_shard
from clipmill.sources.records import Record
from tools.bench import accuracy
from tools.bench.crops import SHARDS, ensure_shards
from tools.bench.end_to_end import Job, samples_per_second
from tools.s3_server import free_port, s3_server

BUCKET = "bench"
NEGLIGIBLE = f"local-dir:{Path(__file__).parent / 'negligible'}"
RANKS = 2
BATCH_SIZE = 200
LATENCY_SECONDS = 0.03
FIRST_LOOK_BYTES = 1 << 16  # each launch reads this much of one shard
SERVER_SETTINGS = {
    "AWS_ACCESS_KEY_ID": "bench",
    "AWS_SECRET_ACCESS_KEY": "throw-away",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}


class Pool(NamedTuple):
    url: str
    shards: int
    samples: int
    tar_bytes: int


class Server:
    """Its objects stay in the folder, so a later run need not make them again."""

    def __init__(self, endpoint: str, stack: ExitStack) -> None:
        self.client, self.latency = boto3.client("s3", endpoint_url=endpoint), 0.0
        with suppress(self.client.exceptions.BucketAlreadyOwnedByYou):
            self.client.create_bucket(Bucket=BUCKET)
        proxy = import_module("tests.support.proxy").Proxy(endpoint, interfere=self._interfere)
        self.requests: list[tuple[str, str, str, int]] = stack.enter_context(proxy).requests
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            os.environ[name] = proxy.endpoint

    def _interfere(self, method: str, _: str) -> int | None:
        time.sleep(self.latency)
        return None if method in ("GET", "HEAD") else 403

    def put(self, key: str, data: bytes) -> None:
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def sizes(self, prefix: str) -> dict[str, int]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{prefix}/")
        return {item["Key"]: item["Size"] for page in pages for item in page.get("Contents", ())}

    def pool(self, shards: int, shard_size: int) -> Pool:
        """As img2dataset writes one: tars, Parquet files and stats files, and no index."""
        prefix = f"pool-{shards}x{shard_size}"

        def upload(shard: tuple[int, dict[str, bytes]]) -> None:
            for ending, data in shard[1].items():
                self.put(f"{prefix}/{shard[0]:05}{ending}", data)

        if len(self.sizes(prefix)) < 3 * shards:
            made = map_in_order(lambda number: shard_files(number, shard_size), range(shards), 2)
            list(map_in_threads(upload, enumerate(made), 8))
        tar_bytes = sum(size for key, size in self.sizes(prefix).items() if key.endswith(".tar"))
        return Pool(f"s3://{BUCKET}/{prefix}", shards, shards * shard_size, tar_bytes)


def uid_of(number: int) -> str:
    return xxhash.xxh3_128_hexdigest(b"%d" % number)


def shard_files(shard: int, size: int) -> dict[str, bytes]:
    numbers, image, table = range(shard * size, (shard + 1) * size), io.BytesIO(), io.BytesIO()
    Image.fromarray(np.random.default_rng(shard).integers(0, 256, (16, 16, 3), np.uint8)).save(image, "JPEG")
    members = {"jpg": image.getvalue(), "txt": b"a small picture"}
    with tempfile.TemporaryDirectory() as scratch:
        samples = ((f"{n:09}", members | {"json": json.dumps({"uid": uid_of(n)}).encode()}) for n in numbers)
        write_shard(Path(scratch, "shard.tar"), samples)
        tar = Path(scratch, "shard.tar").read_bytes()
    pq.write_table(pa.table({"uid": list(map(uid_of, numbers)), "status": ["success"] * size}), table)
    return {".tar": tar, ".parquet": table.getvalue(), "_stats.json": json.dumps({"successes": size}).encode()}


def rank_environment(rank: int, port: int, scratch: str) -> dict[str, str]:
    job = {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return job | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo", "XDG_CACHE_HOME": f"{scratch}/{rank}"}


class Keys:
    """A transform that decodes nothing."""

    def sample(self, record: Record, seed: int) -> int:
        return int(record.key)

    def collate(self, samples: Sequence[int]) -> Batch:
        return {"keys": torch.tensor(samples)}


def keys_of_a_pass(environment: dict[str, str], options: RawOptions, number: int) -> list[int]:
    """Those that one rank's loader gives."""
    os.environ.update(environment)
    with join_world("cpu") as world:
        config = TrainConfig.model_validate({**options, "global_batch_size": BATCH_SIZE, "read_run": 1})
        data = open_training_data(config, world)
        loader = StepLoader(data.source, data.sampler(with_chosen_order(config, data, RANKS)), Keys())
        count, rows = len(data.source) // BATCH_SIZE, split_evenly(range(BATCH_SIZE), RANKS)[world.rank]
        with loader.stream(range(number * count, (number + 1) * count), [rows], 2, world.device) as steps:
            return [key for step in steps for key in step.micro_batches[0]["keys"].tolist()]


@contextmanager
def largest_cache(scratch: str) -> Iterator[list[int]]:
    """Yields the sizes of the ranks' caches, which are measured every second."""
    sizes, done = [0], threading.Event()

    def measure() -> None:
        while not done.wait(1):
            for folder in Path(scratch).glob("*/clipmill-shards-*"):
                found = {}
                for path in list(folder.glob("[!.]*")):
                    with suppress(FileNotFoundError):
                        found[path.name.removesuffix(".part")] = path.stat().st_size
                sizes.append(sum(found.values()))

    threading.Thread(target=measure, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


@dataclass(frozen=True)
class Bench:
    server: Server
    folder: Path
    shards: int
    shard_size: int

    def counts(self) -> None:
        """Requests, bytes and samples of whole passes."""
        pool = self.server.pool(self.shards, self.shard_size)
        kept = sorted(random.Random(0).sample(range(pool.samples), pool.samples * 3 // 10 // BATCH_SIZE * BATCH_SIZE))
        save_subset(self.folder / "subset.npy", from_hex(list(map(uid_of, kept)), "the pool"))
        small = {"shard_cache_gb": 0.15 * pool.tar_bytes / 1e9}
        self._count_passes("all samples, a cache of 15% of the pool", pool, small, range(pool.samples), 1)
        self._count_passes("a 30% subset, a large cache", pool, {"subset": self.folder / "subset.npy"}, kept, 2)

    def start(self) -> None:
        """The time to step 1, and what has been read by then."""
        for shards in (self.shards // 10, self.shards):
            pool = self.server.pool(shards, self.shard_size)
            seconds, read = zip(*(self._first_step(pool) for _ in range(2)), strict=True)
            share = max(read) / pool.tar_bytes
            print(f"{shards:,} shards: step 1 after {min(seconds):.1f} s and {share:.2%} of the pool (two launches)")

    def rate(self, copies: int, lines: int) -> None:
        """The negligible model's samples a second. The pool is larger than a run, so nothing is read twice."""
        crops, local = Path(ensure_shards(self.folder.parent / "shards")).parent, self.folder / f"crops-{copies}"
        names = [f"{number:05}.tar" for number in range(copies * SHARDS)]
        originals = dict(zip(names, itertools.cycle(sorted(crops.glob("*.tar"))), strict=False))
        if len(self.server.sizes(local.name)) <= len(names):
            local.mkdir(exist_ok=True)
            counts = json.loads((crops / "sizes.json").read_text())
            for name, original in originals.items():
                shutil.copyfile(original, local / name)
                self.server.put(f"{local.name}/{name}", original.read_bytes())
            sizes = {name: counts[original.name] for name, original in originals.items()}
            self.server.put(f"{local.name}/sizes.json", json.dumps(sizes).encode())
        pattern, peer = f"{{00000..{len(names) - 1:05}}}.tar", str(self.folder.parent / "peer")
        url = f"s3://{BUCKET}/{local.name}/{pattern}"
        job = Job(f"{local}/{pattern}", NEGLIGIBLE, "cpu", "fp32", 64, 0, 16, lines, compiled=False, peer_packages=peer)
        self.server.latency = LATENCY_SECONDS
        with tempfile.TemporaryDirectory(dir=self.folder) as cache:
            on_disk = samples_per_second("clipmill", job)
            ours = samples_per_second("clipmill", replace(job, shards=url, own_flags=(f"--shard-cache={cache}",)))
        print(f"clipmill: {on_disk:,.0f} samples/s from disk, {ours:,.0f} from the bucket ({ours / on_disk:.0%})")
        # curl starts far sooner than `aws s3 cp`, which is to open_clip's advantage.
        signed = "--aws-sigv4 aws:amz:us-east-1:s3 -H x-amz-content-sha256:UNSIGNED-PAYLOAD -u bench:throw-away"
        command = f"pipe:curl -fs {signed} {os.environ['AWS_ENDPOINT_URL']}/{url.removeprefix('s3://')}"
        theirs = samples_per_second("open_clip", replace(job, shards=command, timed_lines=min(lines, 4)))
        print(f"open_clip: {theirs:,.0f} samples/s from the bucket; clipmill has {ours / theirs:.2f} times that")
        self.server.latency = 0

    def _count_passes(self, label: str, pool: Pool, options: RawOptions, expected: Sequence[int], passes: int) -> None:
        options = {**options, "train_data": pool.url}
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch, largest_cache(scratch) as sizes:
            for number in range(passes):
                self.server.requests.clear()
                port = free_port()
                environments = [rank_environment(rank, port, scratch) for rank in range(RANKS)]
                with ProcessPoolExecutor(RANKS, multiprocessing.get_context("forkserver")) as ranks:
                    shares = ranks.map(keys_of_a_pass, environments, [options] * RANKS, [number] * RANKS)
                    is_exact = sorted(itertools.chain(*shares)) == list(expected)
                requests = list(self.server.requests)
                downloads = sum(path.endswith(".tar") and size > FIRST_LOOK_BYTES for _, path, _, size in requests)
                print(
                    f"{label}, pass {number + 1}: {sum(size for *_, size in requests) / pool.tar_bytes:.3f} times the "
                    f"pool; {len(requests) / pool.shards:.3f} requests a shard, {downloads:,} downloads of shards; "
                    f"largest cache {max(sizes) / pool.tar_bytes:.1%} of the pool; each sample once: {is_exact}",
                    flush=True,
                )

    def _first_step(self, pool: Pool) -> tuple[float, int]:
        flags = f"--global-batch-size={BATCH_SIZE} --epochs=1 --workers=2 --device=cpu --precision=fp32"
        words = [sys.executable, "-u", "-m", "clipmill", "train", *flags.split(), "--log-every-n-steps=1"]
        self.server.requests.clear()
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch, ExitStack() as stack:
            words += [f"--model={NEGLIGIBLE}", f"--train-data={pool.url}", f"--logs={scratch}", "--report-to=none"]
            port, started, outputs = free_port(), time.perf_counter(), []
            for rank in range(RANKS):
                environment = os.environ | rank_environment(rank, port, scratch) | {"OMP_NUM_THREADS": "1"}
                job = subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True, process_group=0)
                stack.enter_context(job)
                stack.callback(os.killpg, job.pid, signal.SIGKILL)
                outputs.append(job.stderr)
            lines = []
            for line in outputs[0] or ():
                if line.startswith("step 1/"):
                    return time.perf_counter() - started, sum(size for *_, size in list(self.server.requests))
                lines.append(line)
        sys.exit("".join(lines))


def shards_per_batch(shards: int, shard_size: int, ranks: int, batch_size: int) -> tuple[float, float]:
    """The mean number of shards in a global batch of the first pass, with WebDataset and in lanes."""
    steps, workers, own = shards * shard_size // batch_size, 4, batch_size // ranks
    measured = range(0, min(steps, 2000), max(1, min(steps, 2000) // 50))
    order, theirs = random.Random(0).sample(range(shards), shards), [set[int]() for _ in range(measured.stop)]
    for rank, worker in itertools.product(range(ranks), range(workers)):
        samples = (shard for shard in order[rank::ranks][worker::workers] for _ in range(shard_size))
        mixed = webdataset.shuffle(5000, initial=1000, rng=random.Random(worker))(samples)  # as open_clip sets it
        for step in range(worker, measured.stop, workers):
            theirs[step].update(itertools.islice(mixed, own))
    settings = {"batch_size": batch_size, "lanes": usual_lanes(ranks), "block": max(USUAL_BLOCK, shard_size)}
    sampler = LaneSampler([shards * shard_size], [np.full(shards, shard_size)], None, read_run=1, seed=0, **settings)
    ours = [{record // shard_size for record in sampler.records(step, range(batch_size))} for step in measured]
    return statistics.mean(len(theirs[step]) for step in measured if theirs[step]), statistics.mean(map(len, ours))


def shuffle() -> None:
    for case in ((12, 5000, 1, 256), (2000, 200, 1, 256), (2000, 200, 2, 512), (1280, 10_000, 8, 4096)):
        label = "{:,} shards of {:,}, {} rank(s), batch {:,}".format(*case)
        print("{}: {:.1f} shards a batch with WebDataset, {:.1f} in lanes".format(label, *shards_per_batch(*case)))


def fashion_accuracy(folder: Path, orders: list[str], steps: int, seeds: list[int]) -> None:
    task = accuracy.fashion(folder / "fashion")
    with ProcessPoolExecutor(min(3, len(seeds)), multiprocessing.get_context("forkserver")) as processes:
        runs = {
            order: [processes.submit(accuracy.measure, task, steps, s, [f"--data-order={order}"], None) for s in seeds]
            for order in orders
        }
        for order, own in runs.items():
            scores = [run.result()[1] for run in own]
            print(f"{order}: top-1 {statistics.mean(scores):.1%} ({' '.join(f'{s:.1%}' for s in scores)})", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.bucket", description=__doc__)
    add = parser.add_argument
    add("--counts", action="store_true", help="requests, bytes and samples of whole passes")
    add("--start", action="store_true", help="the time and the bytes to step 1, with all shards and with a tenth")
    add("--rate", action="store_true", help="samples a second with 30 ms of latency, against disk and open_clip")
    add("--shuffle", action="store_true", help="shards in a batch, against WebDataset")
    add("--accuracy", action="store_true", help="top-1 on Fashion-MNIST, over several seeds")
    add("--shards", type=int, default=2000, help="of the pool for --counts and --start")
    add("--shard-size", type=int, default=200, help="samples in each of those")
    add("--copies", type=int, default=8, help="for --rate: the pool has this many copies of the benchmark's shards")
    add("--lines", type=int, default=8, help="for --rate: how many stretches of 1,024 samples are timed")
    add("--orders", nargs="+", choices=("indexed", "lanes"), default=["lanes"], help="for --accuracy")
    add("--steps", type=int, default=234, help="for --accuracy; the default is one pass")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for --accuracy")
    add("--folder", type=Path, default=Path(".bench"), help="holds the data, and the peer's packages")
    arguments = parser.parse_args()
    if not (arguments.counts or arguments.start or arguments.rate or arguments.shuffle or arguments.accuracy):
        parser.error("choose some of --counts, --start, --rate, --shuffle and --accuracy")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    folder = arguments.folder.absolute()
    if arguments.shuffle:
        shuffle()
    if arguments.counts or arguments.start or arguments.rate:
        if not shutil.which("minio"):
            sys.exit("`minio` is not on the PATH. Run `make .minio/bin/minio`, and add .minio/bin to it.")
        os.environ.update(SERVER_SETTINGS)
        (folder / "bucket").mkdir(parents=True, exist_ok=True)
        with s3_server("minio", folder / "bucket") as endpoint, ExitStack() as stack:
            bench = Bench(Server(endpoint, stack), folder / "bucket", arguments.shards, arguments.shard_size)
            if arguments.counts:
                bench.counts()
            if arguments.start:
                bench.start()
            if arguments.rate:
                bench.rate(arguments.copies, arguments.lines)
    if arguments.accuracy:
        fashion_accuracy(folder, arguments.orders, arguments.steps, arguments.seeds)


if __name__ == "__main__":
    main()
