"""--matryoshka-dims against plain truncation: python -m tools.bench.matryoshka

Both train the demo's model on the demo's scenes, with the demo's options and the same seeds and number of steps.
Both are then scored on unseen scenes at the full width, a half, a quarter and an eighth of it.
"""

import argparse
import io
import json
import logging
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch

import clipmill.cli
from clipmill.options.base import RawOptions
from clipmill.options.yaml_files import read_options, shipped_config
from clipmill.recipes.shared.scenes import write_scenes
from clipmill.recipes.shared.scenes_demo import TRAIN_SCENES, UNSEEN_SCENES
from clipmill.run.trainer import train
from clipmill.scores import at_width
from clipmill.terminal import log

_DIMS = (32, 16, 8)  # of 64


def prepare(folder: Path) -> None:
    if not (folder / "open_clip_config.json").exists():
        write_scenes(folder, TRAIN_SCENES, UNSEEN_SCENES)
        (folder / "open_clip_config.json").write_text(shipped_config("demo/open_clip_config.json").read_text())


def measure(folder: Path, options: RawOptions) -> list[float]:
    """CPU seconds of training, then zero-shot top-1 at the full width and at each of `_DIMS`."""
    own = {"model": f"local-dir:{folder}", "train_data": folder / "train", "device": "cpu", "report_to": "none"}
    demo = read_options(shipped_config("demo/train.yaml")) | own | {"eval_every_steps": None}
    with tempfile.TemporaryDirectory() as output, redirect_stdout(io.StringIO()) as printed:
        before = time.process_time()
        run = train({**demo, **options, "output_dir": output}).folder
        seconds = time.process_time() - before
        words = [f"--data={folder / 'unseen'}", "--json", "--workers=0", "--matryoshka-dims", *map(str, _DIMS)]
        clipmill.cli.main(["eval", str(run), *words])
    scores = json.loads(printed.getvalue())["metrics"]
    return [seconds, scores["acc1"], *(scores[at_width("acc1", width)] for width in _DIMS)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.matryoshka", description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="of each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="holds the data")
    arguments = parser.parse_args()
    prepare(folder := arguments.folder.absolute() / "matryoshka")
    torch.set_num_threads(1)
    log.setLevel(logging.ERROR)
    print(f"{'':<20}{'CPU s':>7}{'full':>8}" + "".join(f"{width:>8}" for width in _DIMS))
    for name, dims in (("plain", ()), ("matryoshka", _DIMS)):
        rows = []
        for seed in arguments.seeds:
            rows.append(measure(folder, {"max_steps": arguments.steps, "seed": seed, "matryoshka_dims": dims}))
            _show(f"{name}, seed {seed}", rows[-1])
        _show(f"{name}, mean", [statistics.mean(column) for column in zip(*rows, strict=True)])


def _show(name: str, row: list[float]) -> None:
    print(f"{name:<20}{row[0]:7.1f}" + "".join(f"{score:8.1%}" for score in row[1:]), flush=True)


if __name__ == "__main__":
    main()
