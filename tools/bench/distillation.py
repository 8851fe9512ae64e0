"""What a stored teacher costs and gains on the demo's scenes: python -m tools.bench.distillation --help

Times are CPU seconds of whole processes on one thread, as in `accuracy`. Run with OMP_NUM_THREADS=1.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

from clipmill.config.resolve import resolve
from clipmill.config.train_config import TrainConfig
from clipmill.data.loader import StepLoader
from clipmill.distributed import World, join_world
from clipmill.recipes.lookup import find_recipe
from clipmill.run.build import build_run
from clipmill.run.folder import RunFolder
from clipmill.run.plan import plan_run
from tools.bench.accuracy import SETTINGS, Task, measure, scenes, score_of, seconds_of_children

_TEACHER_FLAGS = ["--max-steps=400", "--warmup=50", "--lr=2e-3", "--fast", "--report-to=none"]
_STEPS_TO_WARM_UP, _TIMED_STEPS = 3, 30


def train_teacher(task: Task, folder: Path) -> str:
    """The student's architecture, wider and deeper."""
    settings = json.loads((task.model / "open_clip_config.json").read_text())
    model = settings["model_cfg"]
    model["embed_dim"], model["text_cfg"]["layers"] = 96, 2
    model["vision_cfg"] |= {"width": 128, "layers": 4}
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps(settings))
    words = [f"--model=local-dir:{folder}", f"--train-data={task.train}", f"--batch-size={task.batch_size}"]
    seconds = _seconds_of("train", *words, *SETTINGS, *_TEACHER_FLAGS, f"--output-dir={folder}", "--name=run")
    score = score_of(task, f"local-dir:{folder}", f"{folder}/run/checkpoints/epoch_latest.pt")
    return f"teacher {seconds:>7.1f} CPU s in this launch   {task.metric} {score:.1%}"


def make_store(task: Task, folder: Path, views: int) -> str:
    words = [f"--data={task.train}", f"--output={folder}/store", f"--views={views}", "--store-dtype=float16"]
    seconds = _seconds_of("embed", f"{folder}/run", *words, "--overwrite", "--device=cpu", "--workers=0")
    size = sum(path.stat().st_size for path in (folder / "store").rglob("*") if path.is_file())
    return f"store   {seconds:>7.1f} CPU s   {views} view(s), {size / 1e6:.0f} MB"


def step_cost(task: Task, store: Path) -> str:
    """The two runs take steps in turns, and each step loads its own batch."""
    with join_world("cpu") as world, tempfile.TemporaryDirectory() as logs:
        options = {"model": f"local-dir:{task.model}", "train_data": task.train, "batch_size": task.batch_size}
        options |= {"precision": "fp32", "warmup": 0, "output_dir": logs}
        steps = [_timed_step(options | more, world) for more in ({}, {"teacher_embeddings": store})]
        times = [[step(number) for step in steps] for number in range(_STEPS_TO_WARM_UP + _TIMED_STEPS)]
    plain, taught = map(statistics.median, zip(*times[_STEPS_TO_WARM_UP:], strict=True))
    return f"a step  {1000 * plain:.0f} ms, and {1000 * taught:.0f} ms with the store: {taught / plain:.3f} times"


def _timed_step(options: dict[str, object], world: World) -> Callable[[int], float]:
    config = resolve(TrainConfig.model_validate(options))
    plan = plan_run(config, find_recipe(config), RunFolder.of(config), world)
    parts = build_run(plan, world)
    loader = StepLoader(plan.data.source, plan.data.sampler(plan.config), parts.method.transform)

    def step(number: int) -> float:
        start = time.process_time()
        parts.update([loader.load((number, plan.split.rows(0))).batch], number, 1e-4)
        return time.process_time() - start

    return step


def _seconds_of(*words: str) -> float:
    before = seconds_of_children()
    ended = subprocess.run([sys.executable, "-m", "clipmill", *words], capture_output=True, text=True, check=False)
    if ended.returncode:
        sys.exit(ended.stderr)
    return seconds_of_children() - before


def _print_runs(label: str, metric: str, runs: list[Future[tuple[float, float]]]) -> None:
    seconds, score = map(statistics.mean, zip(*(run.result() for run in runs), strict=True))
    each = " ".join(f"{run.result()[1]:.1%}" for run in runs)
    print(f"{label} {seconds:>7.1f} CPU s   {metric} {score:.1%}   ({each})", flush=True)


def main() -> None:
    parts = ["teacher", "store", "plain", "students", "step"]
    parser = argparse.ArgumentParser(prog="python -m tools.bench.distillation", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--views", type=int, default=1)
    parser.add_argument("--plain-steps", type=int, default=200)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 135], help="of the students")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--flags", type=shlex.split, default=[], help="for the students, such as --flags=--fast")
    parser.add_argument("--jobs", type=int, default=2, help="processes at a time")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="holds the data, the teacher and the store")
    arguments = parser.parse_args()
    task, folder = scenes(arguments.folder.absolute() / "scenes"), arguments.folder.absolute() / "scenes-teacher"
    with ProcessPoolExecutor(arguments.jobs) as pool:

        def start(steps: int, flags: list[str]) -> list[Future[tuple[float, float]]]:
            return [pool.submit(measure, task, steps, seed, flags, None) for seed in arguments.seeds]

        teacher = pool.submit(train_teacher, task, folder) if "teacher" in arguments.only else None
        if "plain" in arguments.only:
            _print_runs(f"plain,   {arguments.plain_steps:>4} steps", task.metric, start(arguments.plain_steps, []))
        if teacher:
            print(teacher.result(), flush=True)
        if "store" in arguments.only:
            print(make_store(task, folder, arguments.views), flush=True)
        flags = [f"--teacher-embeddings={folder}/store", *arguments.flags]
        students = {steps: start(steps, flags) for steps in arguments.steps if "students" in arguments.only}
        for steps, runs in students.items():
            _print_runs(f"student, {steps:>4} steps", task.metric, runs)
    if "step" in arguments.only:
        print(step_cost(task, folder / "store"))


if __name__ == "__main__":
    main()
