"""CPU time against accuracy, for whole runs of several lengths: python -m tools.bench.accuracy --help

A run's time is all that its process takes on one thread, from the imports to the last save. Scoring comes after.
"""

import argparse
import io
import json
import random
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from PIL import Image

import clipmill.cli
from clipmill.options.yaml_files import shipped_config
from clipmill.recipes.shared.scenes import CLASS_NAMES, described_scenes
from clipmill.shards.writer import Sample, write_shards
from tools.bench.end_to_end import with_peer_packages

# The reference run's, whose warm-up is 50 of its 234 steps.
SETTINGS = ["--precision=fp32", "--lr=1e-3", "--wd=0.2", "--beta2=0.98", "--eps=1e-6", "--device=cpu", "--workers=0"]
_WARM_UP_SHARE = 50 / 234
_CELL = 24


class Task(NamedTuple):
    model: Path
    train: Path
    test: Path
    batch_size: int
    metric: str


def fashion(folder: Path) -> Task:
    if not (folder / "eval").exists():
        subprocess.run([sys.executable, "-m", "tools.fashion_mnist", folder], check=True)
    return Task(shipped_config("nano/open_clip_config.json").parent, folder / "train", folder / "eval", 256, "acc1")


def scenes(folder: Path) -> Task:
    """Three of the demo's objects in each picture, all named in its caption."""
    if not (folder / "open_clip_config.json").exists():
        for split, count in (("train", 40_000), ("test", 1000)):
            write_shards(folder / split, _collages(split, count), 5000)
        settings = json.loads(shipped_config("demo/open_clip_config.json").read_text())
        settings["model_cfg"]["vision_cfg"]["image_size"] = 2 * _CELL
        (folder / "open_clip_config.json").write_text(json.dumps(settings))
    return Task(folder, folder / "train", folder / "test", 128, "mean_recall@1")


def _collages(split: str, count: int) -> Iterator[Sample]:
    draws, objects = random.Random(split), described_scenes(split, 3 * count)
    for number in range(count):
        picture, names = Image.new("RGB", (2 * _CELL, 2 * _CELL)), []
        for cell in draws.sample(range(4), 3):
            _, scene = next(objects)
            part = Image.open(io.BytesIO(scene["jpg"])).resize((_CELL, _CELL))
            picture.paste(part, (cell % 2 * _CELL, cell // 2 * _CELL))
            names.append(CLASS_NAMES[int(scene["cls"])])
        picture.save(encoded := io.BytesIO(), "JPEG", quality=95)
        yield f"{number:06}", {"jpg": encoded.getvalue(), "txt": "a {}, a {} and a {}".format(*names).encode()}


def measure(task: Task, steps: int, seed: int, flags: list[str], peer_packages: str | None) -> tuple[float, float]:
    """CPU seconds and the score; with `peer_packages`, of open_clip's trainer."""
    model, shards = f"local-dir:{task.model}", len(list(task.train.glob("*.tar")))
    words = [f"--model={model}", f"--train-data={task.train}/{{00000..{shards - 1:05}}}.tar", f"--seed={seed}"]
    words += [f"--batch-size={task.batch_size}", f"--train-num-samples={steps * task.batch_size}", "--epochs=1"]
    words += [f"--warmup={round(_WARM_UP_SHARE * steps)}", *SETTINGS, *flags]
    program, last = (["open_clip_train.main"], "1") if peer_packages else (["clipmill", "train"], "latest")
    environment = with_peer_packages(peer_packages or "") | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as logs:
        before = seconds_of_children()
        command = [sys.executable, "-m", *program, *words, f"--logs={logs}", "--name=run"]
        if (ended := subprocess.run(command, env=environment, capture_output=True, text=True, check=False)).returncode:
            sys.exit(ended.stderr)
        return seconds_of_children() - before, score_of(task, model, f"{logs}/run/checkpoints/epoch_{last}.pt")


def score_of(task: Task, model: str, weights: str) -> float:
    with redirect_stdout(io.StringIO()) as printed:
        clipmill.cli.main(["eval", model, f"--pretrained={weights}", f"--data={task.test}", "--json", "--workers=0"])
    return json.loads(printed.getvalue())["metrics"][task.metric]


def seconds_of_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    tasks = {"fashion": fashion, "scenes": scenes}
    parser = argparse.ArgumentParser(prog="python -m tools.bench.accuracy", description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--steps", type=int, nargs="+", default=[234], help="each is a run with a whole schedule")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--flags", type=shlex.split, default=[], help="for the trainer, such as --flags=--fast")
    parser.add_argument("--peer", action="store_true", help="run open_clip's trainer")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="holds the data, and the peer's packages")
    arguments = parser.parse_args()
    task = tasks[arguments.task](arguments.folder.absolute() / arguments.task)
    peer_packages = str(arguments.folder.absolute() / "peer") if arguments.peer else None
    for steps in arguments.steps:
        runs = [measure(task, steps, seed, arguments.flags, peer_packages) for seed in arguments.seeds]
        seconds, score = map(statistics.mean, zip(*runs, strict=True))
        each = " ".join(f"{score:.1%}" for _, score in runs)
        print(f"{steps:>6} steps {seconds:>8.1f} CPU s   {task.metric} {score:.1%}   ({each})", flush=True)


if __name__ == "__main__":
    main()
