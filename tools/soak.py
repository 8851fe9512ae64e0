"""Kill a run at random moments, changing its world size, and check that it loses and repeats nothing.

    python tools/soak.py [--kills 50] [--output-dir s3://bucket/soak] [-- --fsdp --workers 2]

The ranks write down each sample as it enters an update. The verdict rests on those notes, not on the run's own plan.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import random
import secrets
import signal
import socket
import sys
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import clipmill
from clipmill import cli
from clipmill.checkpoint.store import CheckpointStore
from clipmill.cli.train import config_of
from clipmill.config.resolve import resolve
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Batch, Transform
from clipmill.data.loader import StepLoader
from clipmill.engine.update import Update
from clipmill.recipes.shared.scenes import write_scenes
from clipmill.run.folder import RunFolder
from clipmill.sources.records import Record
from clipmill.storage.journal import METRICS, Journal

SAMPLES, BATCH = 101, 12  # no world size or batch divides a pass
MODEL = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 16, "layers": 1, "head_width": 8},
    "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
}
PATIENCE = 300
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["clipmill.run.trainer", "torch._dynamo"])

Steps = dict[int, list[tuple[int, int]]]  # each step's rows: a sample's label and the seed of its augmentation


class SoakFailure(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise SoakFailure(complaint)


@dataclasses.dataclass
class Labelling:
    """Sends each sample's identity along with its tensors, through workers and prefetching."""

    inner: Transform

    def sample(self, record: Record, seed: int) -> Any:
        return self.inner.sample(record, seed), (zlib.crc32(record.key.encode()), seed % 2**62)

    def collate(self, samples: Sequence[Any]) -> Batch:
        parts, labels = zip(*samples, strict=True)
        return self.inner.collate(parts) | {"labels of the soak": torch.tensor(labels)}


def be_a_rank(words: list[str], variables: dict[str, str], notes: Path) -> None:
    os.environ.update(variables)
    torch.set_num_threads(1)
    for descriptor in (1, 2):
        os.dup2(os.open(notes.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    stream, update = StepLoader.stream, Update.__call__

    def labelled_stream(self: StepLoader, *arguments: Any, **options: Any) -> Any:
        return stream(dataclasses.replace(self, transform=Labelling(self.transform)), *arguments, **options)

    def noted_update(self: Update, micro_batches: list[Batch], step: int, lr: float) -> Any:
        rows = [row for batch in micro_batches for row in batch.pop("labels of the soak").tolist()]
        with open(notes, "a") as file:
            file.write(json.dumps([step + 1, rows]) + "\n")
        return update(self, micro_batches, step, lr)

    StepLoader.stream, Update.__call__ = labelled_stream, noted_update  # type: ignore[method-assign]
    sys.exit(cli.main(words))


class Launch:
    def __init__(self, words: list[str], size: int, folder: Path) -> None:
        folder.mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        self._notes = [folder / f"{rank}.jsonl" for rank in range(size)]
        self.ranks = []
        for rank, notes in enumerate(self._notes):
            variables = dict(os.environ) | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            self.ranks.append(PROCESSES.Process(target=be_a_rank, args=(words, variables, notes)))
            self.ranks[-1].start()

    def __enter__(self) -> "Launch":
        return self

    def __exit__(self, *_: object) -> None:
        for rank in self.ranks:
            rank.kill()
            rank.join()

    def has_begun(self) -> bool:
        return all(notes.exists() for notes in self._notes)

    def exit_codes(self) -> list[int | None]:
        return [rank.exitcode for rank in self.ranks]

    def has_ended(self) -> bool:
        return None not in self.exit_codes()

    def run_until(self, condition: Callable[[], bool], *, may_end: bool = False) -> None:
        deadline = time.monotonic() + PATIENCE
        while (may_end or set(self.exit_codes()) == {None}) and not condition():
            require(time.monotonic() < deadline, f"the launch hangs:\n{self.logs()}")
            time.sleep(0.005)
        require(may_end or set(self.exit_codes()) == {None}, f"the launch ended by itself:\n{self.logs()}")

    def logs(self) -> str:
        return "".join(log.read_text()[-2000:] for notes in self._notes if (log := notes.with_suffix(".log")).exists())

    def consumed(self) -> Steps:
        """The steps that every rank began."""
        parts = defaultdict(list)
        for notes in self._notes:
            for line in notes.read_text().split("\n")[:-1] if notes.exists() else []:
                step, rows = json.loads(line)
                parts[step].append(rows)
        whole = {step: shares for step, shares in parts.items() if len(shares) == len(self._notes)}
        return {step: [(label, seed) for rows in shares for label, seed in rows] for step, shares in whole.items()}


def add_launch(history: Steps, consumed: Steps, saved_step: int) -> None:
    """A launch must begin right after the newest checkpoint, and do lost steps again with the same samples."""
    expected = list(range(saved_step + 1, saved_step + 1 + len(consumed)))
    require(sorted(consumed) == expected, f"after the checkpoint of step {saved_step} came steps {sorted(consumed)}")
    for step, rows in consumed.items():
        require(history.setdefault(step, rows) == rows, f"step {step} had other samples or seeds the second time")


def check_passes(history: Steps, last_step: int, samples: int) -> None:
    """Each pass holds every sample once, and the unfinished one none twice."""
    require(sorted(history) == list(range(1, last_step + 1)), f"not every step up to {last_step} was taken")
    labels = [label for step in sorted(history) for label, _ in history[step]]
    require(len(set(labels)) == min(samples, len(labels)), f"{len(set(labels))} of {samples} samples were seen")
    for first in range(0, len(labels), samples):
        [(_, most)] = Counter(labels[first : first + samples]).most_common(1)
        require(most == 1, f"pass {first // samples + 1} has one sample {most} times, and so lacks another")


def newest_step(store: CheckpointStore) -> int:
    """Having read every checkpoint that is there."""
    steps = store.steps()
    for path in map(store.path_of, steps):
        try:
            clipmill.load(str(path))
        except Exception as error:
            raise SoakFailure(f"{path} is unreadable: {error}") from error
    return max(steps, default=0)


def kill_at_random(launch: Launch, draws: random.Random, start_up: float) -> str:
    if in_start_up := draws.random() < 0.2:
        moment = time.monotonic() + draws.uniform(0, start_up)
    else:
        launch.run_until(launch.has_begun)
        moment = time.monotonic() + draws.uniform(0, 2)
    launch.run_until(lambda: time.monotonic() >= moment)
    # Without a launcher, ranks that have not met yet would wait out --rank-timeout for the dead one.
    victim = None if in_start_up or draws.random() < 0.5 else draws.randrange(len(launch.ranks))
    for rank in launch.ranks if victim is None else [launch.ranks[victim]]:
        rank.kill()
    launch.run_until(launch.has_ended, may_end=True)
    require(set(launch.exit_codes()) <= {-signal.SIGKILL, 1}, f"exit codes {launch.exit_codes()}:\n{launch.logs()}")
    return "all" if victim is None else f"rank {victim}"


def prepare(scratch: Path, output_dir: str | None, flags: list[str]) -> tuple[list[str], TrainConfig]:
    write_scenes(scratch, SAMPLES, 1)
    (scratch / "open_clip_config.json").write_text(json.dumps({"model_cfg": MODEL}))
    words = ["--model", f"local-dir:{scratch}", "--train-data", str(scratch / "train")]
    words += ["--output-dir", output_dir or str(scratch / "runs"), "--name", f"soak-{secrets.token_hex(4)}"]
    words += f"--global-batch-size {BATCH} --max-steps 1000000 --lr 1e-4 --warmup 10 --save-every-steps 3".split()
    words += ["--device=cpu", "--precision=fp32", "--workers=1", "--report-to=none", "--log-every-n-steps=1", *flags]
    return ["train", *words], resolve(config_of(cli.parse_command("train", words)))


def soak(options: argparse.Namespace, scratch: Path) -> str:
    words, config = prepare(scratch, options.output_dir, options.flags)
    folder, draws = RunFolder.of(config), random.Random(options.seed)
    history: Steps = {}
    saved, size = 0, 0
    for number in range(1, options.kills + 1):
        size = draws.choice([other for other in range(1, options.max_ranks + 1) if other != size] or [1])
        with Launch(words, size, scratch / f"launch-{number}") as launch:
            victims = kill_at_random(launch, draws, start_up=3)
        add_launch(history, launch.consumed(), saved)
        saved, before = newest_step(folder.stores[0]), saved
        require(saved >= before, f"the checkpoint of step {before} is gone, and the newest is of step {saved}")
        reached = max(launch.consumed(), default="none")
        print(f"kill {number}: {victims} of {size} rank(s), in step {reached}; saved step {saved}", flush=True)

    last = max(history, default=0) + SAMPLES // BATCH + 1
    with Launch([*words, f"--stop-after-step={last}"], options.max_ranks, scratch / "last-launch") as launch:
        launch.run_until(launch.has_ended, may_end=True)
    require(not any(launch.exit_codes()), f"the last launch failed:\n{launch.logs()}")
    add_launch(history, launch.consumed(), saved)
    check_passes(history, last, SAMPLES)
    require(newest_step(folder.stores[0]) == last, f"step {last} was not saved")
    logged = [line["step"] for line in Journal(folder.path / METRICS).entries() if "loss" in line]
    require(len(set(logged)) == len(logged) and logged[-1] == last, f"metrics.jsonl has the steps {logged}")
    samples = sum(map(len, history.values()))
    return f"{options.kills} kills, {last} steps, {samples} samples: none lost or repeated, every checkpoint readable"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--max-ranks", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", help="on disk or in a bucket (default: a temporary folder)")
    parser.add_argument("flags", nargs="*", help="after --, more flags of `clipmill train`, other than for its data")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="clipmill-soak-") as scratch:
        try:
            print(soak(options, Path(scratch)))
        except SoakFailure as failure:
            sys.exit(f"FAILED: {failure}")


if __name__ == "__main__":
    main()
