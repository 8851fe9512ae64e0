"""Strike runs with random faults, and check that they lose nothing, repeat nothing and never hang.

    python tools/soak.py --faults 1000 --seed 0     # faults of every kind
    python tools/soak.py --kills 50 [--output-dir s3://bucket/soak] [-- --fsdp]

The faults are SIGKILL of ranks, SIGKILL and SIGSTOP of loader workers, SIGTERM, and outages of a bucket: MinIO's if
it is on PATH, or else moto's. Each run has three phases, in the indexed or the lane order, and each launch draws its
ranks and workers anew. The ranks write down each sample as it enters an update. Those notes must hold every sample
once a pass, and they and the losses must equal an unbroken run's. Several seeds can run side by side.
"""

import argparse
import gc
import gzip
import itertools
import json
import os
import random
import secrets
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("OMP_NUM_THREADS", "1")  # a forked process cannot use its parent's threads

import boto3
import torch

import clipmill
from clipmill import cli
from clipmill.checkpoint.store import CheckpointStore
from clipmill.recipes.shared.scenes import described_scenes, write_scenes
from clipmill.shards.writer import write_shards
from clipmill.storage.files import publish_copy, remove_tree
from clipmill.storage.journal import METRICS, Journal
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log, muted
from tools.s3_server import s3_server
from tools.soaking.checks import SoakFailure, Steps, add_launch, check_losses, check_passes, require
from tools.soaking.faults import AT_START_UP, FAULTS, KILLS, Fault, Striker
from tools.soaking.launch import Launch, make_faults_cheap
from tools.soaking.outages import Proxy

# No batch divides a pass in the indexed order. Lanes end their passes together only if they have equal shares.
SAMPLES = {"indexed": 101, "lanes": 96}
ORDER_FLAGS = {"indexed": ["--read-run=4"], "lanes": ["--lanes=4", "--shuffle-block=8"]}
PHASES = [{}, {"global_batch_size": 8, "force_image_size": 24}, {}]
VISION = {"image_size": 16, "patch_size": 8, "width": 16, "layers": 1, "head_width": 8}
TEXT = {"context_length": 48, "vocab_size": 514, "width": 16, "heads": 2, "layers": 1}
FLAGS = [
    "--global-batch-size=12",
    "--lr=1e-3",
    "--warmup=10",
    "--save-every-steps=5",
    "--eval-every-steps=25",
    "--log-every-n-steps=1",
    "--device=cpu",
    "--precision=fp32",
    "--report-to=none",
    "--rank-timeout=20",
]
BUCKET = "s3://soak"


@dataclass(frozen=True)
class Outcome:
    history: Steps
    losses: list[tuple[int, float]]
    evaluated: list[int]


class Soak:
    def __init__(self, options: argparse.Namespace, scratch: Path, proxy: Proxy | None) -> None:
        self.options, self.scratch, self.proxy = options, scratch, proxy
        self.draws = random.Random(options.seed)
        self.faults, self.goal = (KILLS, options.kills) if options.kills else (FAULTS, options.faults)
        self.last_step = len(PHASES) * options.phase_steps
        self.hits: Counter[str] = Counter()
        self.launches = 0
        self._data = {order: self._write_data(order) for order in SAMPLES}
        self._write_model_and_phases()

    def run(self) -> str:
        self._warm_up()
        unbroken: dict[str, Outcome] = {}
        runs, worst = Counter[str](), 0.0
        for order in itertools.cycle(self.draws.sample(list(SAMPLES), 2)):
            if self.hits.total() >= self.goal:
                break
            if order not in unbroken:
                unbroken[order] = self._unbroken_run(order)
            is_in_bucket = self.proxy and self.draws.random() < 0.25
            home = self.options.output_dir or (f"{BUCKET}/runs" if is_in_bucket else self.scratch / "runs")
            outcome = self._struck_run(order, place_of(home) / f"soak-{secrets.token_hex(4)}")
            check_passes(outcome.history, self.last_step, SAMPLES[order])
            require(outcome.history == unbroken[order].history, "the samples or seeds are not the unbroken run's")
            require(outcome.evaluated == unbroken[order].evaluated, f"the steps {outcome.evaluated} were evaluated")
            worst = max(worst, check_losses(outcome.losses, unbroken[order].losses))
            runs[order] += 1
        counts = "".join(f"{self.hits[fault.name]:6}  {fault.name}\n" for fault in [AT_START_UP, *self.faults])
        return (
            f"{counts}{self.hits.total()} faults in {self.launches} launches of {runs['indexed']} indexed and "
            f"{runs['lanes']} lane runs of {self.last_step} steps: none lost or repeated a sample or hung, every "
            f"checkpoint was readable, and every loss was within {worst:.1e} of the unbroken run's"
        )

    def _write_data(self, order: str) -> Place:
        folder = self.scratch / order
        write_shards(folder, described_scenes("train", SAMPLES[order]), shard_size=6)
        if not self.proxy:
            return folder
        files = [path for path in folder.rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.suffix != ".tar"):  # an index must be newer than its shard
            publish_copy(path, place_of(f"{BUCKET}/{path.relative_to(self.scratch)}"))
        return place_of(f"{BUCKET}/{order}")

    def _write_model_and_phases(self) -> None:
        write_scenes(self.scratch, 1, 6)  # to evaluate on
        (merges := self.scratch / "no_merges.txt.gz").write_bytes(gzip.compress(b""))  # so a token is a byte
        text = TEXT | {"tokenizer_kwargs": {"bpe_path": str(merges)}}
        model = {"embed_dim": 16, "vision_cfg": VISION, "text_cfg": text}
        (self.scratch / "open_clip_config.json").write_text(json.dumps({"model_cfg": model}))
        phases = [phase | {"max_steps": self.options.phase_steps} for phase in PHASES]
        (self.scratch / "phases.yaml").write_text(json.dumps({"phases": phases}))

    def _words(self, order: str, folder: Place, workers: int) -> list[str]:
        scratch = self.scratch
        words = ["train", f"--config={scratch}/phases.yaml", f"--model=local-dir:{scratch}", *FLAGS]
        words += [f"--train-data={self._data[order]}", f"--data-order={order}", *ORDER_FLAGS[order]]
        words += [f"--zeroshot-data={scratch}/unseen", f"--output-dir={folder.parent}", f"--name={folder.name}"]
        # Too small for the data, which therefore keeps coming from the bucket.
        cache = [f"--shard-cache={scratch}/shards", "--shard-cache-gb=0.0002"] if self.proxy else []
        return [*words, *cache, f"--workers={workers}", *self.options.flags]

    def _warm_up(self) -> None:
        """Import here all that a run needs, so that no rank has to."""
        with muted(log):
            words = self._words("lanes", self.scratch / "runs" / "warm-up", workers=0)
            require(cli.main([*words, "--stop-after-step=1"]) == 0, "a run fails without any fault")
        gc.freeze()  # or a forked process's first collection would copy every page

    def _unbroken_run(self, order: str) -> Outcome:
        folder = self.scratch / "runs" / f"unbroken-{order}"
        with Launch(self._words(order, folder, workers=0), 1, self.scratch / folder.name, pause=0) as launch:
            launch.run_to_the_end()
        launch.require(launch.exit_codes() == [0], "the unbroken run failed")
        return _outcome(launch.consumed(), folder)

    def _struck_run(self, order: str, folder: Place) -> Outcome:
        history: Steps = {}
        store, readable = CheckpointStore(folder / "checkpoints"), set[int]()
        saved, size, is_finished = 0, 0, False
        while not is_finished:
            self.launches += 1
            size = self.draws.choice([other for other in range(1, self.options.max_ranks + 1) if other != size] or [1])
            workers = self.draws.choice([0, 1, 1, 2])
            has = {"ranks": size > 1, "workers": workers, "proxy": self.proxy, "run on disk": isinstance(folder, Path)}
            faults = [fault for fault in self.faults if all(has[need] for need in fault.needs)]
            with Launch(self._words(order, folder, workers), size, self.scratch / f"launch-{self.launches}") as launch:
                struck = self._strike(striker := Striker(launch, self.draws, self.proxy), faults)
            add_launch(history, launch.consumed(), saved)
            saved, before = _newest_step(store, readable), saved
            require(saved >= before, f"the checkpoint of step {before} is gone, and the newest is of step {saved}")
            is_finished = self._judge(striker, before, saved)
            where = (
                f"{order}, {'on disk' if has['run on disk'] else 'in a bucket'}, {size} rank(s) of {workers} worker(s)"
            )
            print(f"launch {self.launches} ({where}) saved step {saved}: {', '.join(struck) or 'no fault'}", flush=True)
        outcome = _outcome(history, folder)
        remove_tree(folder)
        return outcome

    def _strike(self, striker: Striker, faults: list[Fault]) -> list[str]:
        """Until the launch has ended. Returns the faults that hit it."""
        launch, struck = striker.launch, []

        def strike(fault: Fault) -> None:
            if fault.strike(striker):
                struck.append(fault.name)
                self.hits[fault.name] += 1

        # All ranks: without a launcher, those that have not met yet would wait out --rank-timeout for a dead one.
        is_early = self.hits.total() < self.goal and self.draws.random() < 0.1
        if is_early and launch.run_for(self.draws.uniform(0, 1)) and not launch.steps_begun():
            strike(AT_START_UP)
        while self.hits.total() < self.goal and striker.await_a_moment():
            strike(*self.draws.choices(faults, [fault.weight for fault in faults]))
        launch.run_to_the_end()
        return struck

    def _judge(self, striker: Striker, resumed_at: int, saved: int) -> bool:
        """Whether the run is finished. The launch must have ended as its faults allow."""
        launch, logs = striker.launch, striker.launch.logs()
        codes = set(launch.exit_codes())
        if striker.ending == "killed":
            launch.require(codes <= {-signal.SIGKILL, 0, 1}, "a kill ended the other ranks badly")
            return False
        if striker.ending and saved == self.last_step and codes != {0}:  # it no longer caught signals
            launch.require(codes <= {-signal.SIGTERM, 0, 1}, "a signal ended the other ranks badly")
            return False
        gave_up = striker.lost_workers >= 3 and "lost in a row" in logs
        launch.require(codes == {int(gave_up)}, "the launch failed")
        launch.require("Traceback" not in logs, "the launch printed a traceback")
        launch.require(saved == max(launch.consumed(), default=resumed_at), f"it took steps after saving step {saved}")
        is_finished = not gave_up and "Stopped (" not in logs
        launch.require(saved == self.last_step or not is_finished, "the launch ended by itself")
        return is_finished


def _outcome(history: Steps, folder: Place) -> Outcome:
    lines = list(Journal(folder / METRICS).entries())
    evaluated = [line["step"] for line in lines if "eval/zeroshot_top1" in line]
    return Outcome(history, [(line["step"], line["loss"]) for line in lines if "loss" in line], evaluated)


def _newest_step(store: CheckpointStore, readable: set[int]) -> int:
    """Having read every checkpoint that is new."""
    steps = store.steps()
    for path in map(store.path_of, set(steps) - readable):
        try:
            with muted(log):
                clipmill.load(str(path))
        except Exception as error:
            raise SoakFailure(f"{path} is unreadable: {error}") from error
    readable.update(steps)
    return max(steps, default=0)


def _open_bucket(scratch: Path, opened: ExitStack) -> Proxy:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="soak", AWS_SECRET_ACCESS_KEY="soak-secret", AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
    endpoint = opened.enter_context(s3_server("minio" if shutil.which("minio") else "moto", scratch))
    boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket=BUCKET.removeprefix("s3://"))
    proxy = opened.enter_context(Proxy(endpoint))
    os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
    return proxy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    count = parser.add_mutually_exclusive_group()
    count.add_argument("--faults", type=int, default=100, help="how many must hit a live run (default: 100)")
    count.add_argument("--kills", type=int, help="the same with SIGKILL of ranks alone, and data on disk")
    parser.add_argument("--seed", type=int, default=0, help="of the faults; their moments depend on the machine too")
    parser.add_argument("--max-ranks", type=int, default=3)
    parser.add_argument("--phase-steps", type=int, default=40, help="a multiple of 4 (default: 40)")
    parser.add_argument("--output-dir", help="on disk, or in a bucket of yours, which rules outages out")
    parser.add_argument("flags", nargs="*", help="after --, more flags of `clipmill train`, other than for its data")
    options = parser.parse_args()
    if options.phase_steps < 4 or options.phase_steps % 4:
        parser.error("--phase-steps must be a multiple of 4")
    torch.set_num_threads(1)
    make_faults_cheap()
    scratch = Path(tempfile.mkdtemp(prefix="clipmill-soak-"))
    # A process that has seen a GPU cannot fork ranks.
    os.environ.update(XDG_CACHE_HOME=str(scratch / "cache"), CUDA_VISIBLE_DEVICES="")
    tempfile.tempdir = str(scratch)  # for what killed ranks leave behind
    with ExitStack() as opened:
        has_outages = not options.kills and "://" not in (options.output_dir or "")
        try:
            print(Soak(options, scratch, _open_bucket(scratch, opened) if has_outages else None).run())
        except SoakFailure as failure:
            sys.exit(f"FAILED: {failure}\nThe runs and their logs are in {scratch}.")
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
