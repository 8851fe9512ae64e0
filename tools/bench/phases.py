"""A first phase at low resolution against a single phase, at equal training time: python -m tools.bench.phases

Both train the demo's model with 64 patches on the demo's scenes, with the demo's options and one cosine schedule.
Short trial runs tell how many steps fit in the time. Each run has one thread, and counts its CPU seconds in `train`.
"""

import argparse
import io
import json
import logging
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import clipmill.cli
from clipmill.options.base import RawOptions
from clipmill.options.yaml_files import read_options, shipped_config
from clipmill.recipes.shared.scenes import write_scenes
from clipmill.recipes.shared.scenes_demo import TRAIN_SCENES, UNSEEN_SCENES
from clipmill.run.trainer import train
from clipmill.storage.journal import METRICS, Journal
from clipmill.terminal import log

_FULL, _LOW, _PATCH = 32, 16, 4
_TRIAL_STEPS = 30


def prepare(folder: Path) -> None:
    if not (folder / "open_clip_config.json").exists():
        write_scenes(folder, TRAIN_SCENES, UNSEEN_SCENES)
        settings = json.loads(shipped_config("demo/open_clip_config.json").read_text())
        settings["model_cfg"]["vision_cfg"]["patch_size"] = _PATCH
        (folder / "open_clip_config.json").write_text(json.dumps(settings))


def options_of(folder: Path, output: str) -> RawOptions:
    own = {"model": f"local-dir:{folder}", "train_data": folder / "train", "output_dir": output, "device": "cpu"}
    return read_options(shipped_config("demo/train.yaml")) | own | {"report_to": "none", "eval_every_steps": None}


def seconds_a_step(folder: Path, side: int) -> float:
    with tempfile.TemporaryDirectory() as output:
        trial = {"force_image_size": side, "stop_after_step": _TRIAL_STEPS, "log_every_n_steps": 1}
        options = {**options_of(folder, output), **trial}
        rates = [line["samples_per_second"] for line in Journal(train(options).folder / METRICS).entries()]
    return int(options["global_batch_size"]) / statistics.median(rates)


def measure(folder: Path, length: RawOptions, seed: int) -> tuple[float, float]:
    """CPU seconds, and zero-shot top-1 on unseen scenes at the full size."""
    with tempfile.TemporaryDirectory() as output, redirect_stdout(io.StringIO()) as printed:
        before = time.process_time()
        run = train({**options_of(folder, output), "max_steps": None, "seed": seed, **length}).folder
        seconds = time.process_time() - before
        clipmill.cli.main(["eval", str(run), f"--data={folder / 'unseen'}", "--json", "--workers=0"])
    return seconds, json.loads(printed.getvalue())["metrics"]["acc1"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.phases", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of training, for each run")
    parser.add_argument("--low-share", type=float, default=2 / 3, help="of that time, at half the resolution")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="holds the data")
    arguments = parser.parse_args()
    prepare(folder := arguments.folder.absolute() / "phases")
    torch.set_num_threads(1)
    log.setLevel(logging.ERROR)
    with ProcessPoolExecutor(arguments.jobs, get_context("fork")) as pool:
        full, low = pool.map(partial(seconds_a_step, folder), (_FULL, _LOW))
        low_seconds = arguments.seconds * arguments.low_share
        steps = round(arguments.seconds / full)
        first, second = round(low_seconds / low), round((arguments.seconds - low_seconds) / full)
        phases = [{"max_steps": first, "force_image_size": _LOW}, {"max_steps": second}]
        lengths: dict[str, RawOptions] = {
            f"{steps} steps at {_FULL} pixels": {"max_steps": steps},
            f"{first} at {_LOW}, then {second} at {_FULL}": {"phases": phases},
        }
        runs = {
            (name, seed): pool.submit(measure, folder, lengths[name], seed)
            for seed in arguments.seeds
            for name in lengths
        }
        for name in lengths:
            seconds, scores = zip(*(runs[name, seed].result() for seed in arguments.seeds), strict=True)
            each = " ".join(f"{score:.1%}" for score in scores)
            print(f"{name:<28} {statistics.mean(seconds):6.1f} CPU s   top-1 {statistics.mean(scores):.1%}   ({each})")


if __name__ == "__main__":
    main()
