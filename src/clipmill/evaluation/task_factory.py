"""The evaluations that options ask for."""

import itertools
import re
from pkgutil import resolve_name

from clipmill.data.split import split_pairs
from clipmill.data.training_data import TrainingData
from clipmill.evaluation.imagenet import open_imagenet
from clipmill.evaluation.retrieval import RECALLS, RetrievalTask
from clipmill.evaluation.task import RecognisedTask, RunEvaluation, Task
from clipmill.evaluation.zeroshot import ZeroShotTask
from clipmill.options.common import CommonOptions
from clipmill.options.import_paths import DATASET
from clipmill.registry import RECIPE_TASKS
from clipmill.sources.purpose import is_for_retrieval
from clipmill.sources.records import Team
from clipmill.storage.urls import place_of


def open_zero_shot_tasks(config: CommonOptions, team: Team) -> list[RunEvaluation]:
    evaluations = []
    for prefix, path, open_task in (
        *((prefix, path, ZeroShotTask.open) for prefix, path in _zero_shot_sets(config.zeroshot_data).items()),
        ("imagenet", config.imagenet_val, open_imagenet),
        ("imagenet_v2", config.imagenet_v2, open_imagenet),
    ):
        if path:
            task = open_task(path, config, team)
            names = {key: f"{prefix}_{name}" for key, name in _logged_names(task).items()}
            evaluations.append(RunEvaluation(task, config, config.zeroshot_frequency, names))
    return evaluations


def open_tasks(config: CommonOptions, team: Team) -> list[RunEvaluation]:
    evaluations = open_zero_shot_tasks(config, team)
    if config.val_data:
        evaluations.append(_validation(RetrievalTask.open(config.val_data, config, team), config))
    return evaluations


def hold_out_pairs(config: CommonOptions, data: TrainingData, team: Team) -> tuple[TrainingData, RunEvaluation]:
    rest, held_out = split_pairs(config, data, team)
    return rest, _validation(RetrievalTask.on(held_out, config, team), config)


def _validation(retrieval: RetrievalTask, config: CommonOptions) -> RunEvaluation:
    names = {key: f"val_{key}" for key in (retrieval.main_metric, *RECALLS, "loss")}
    return RunEvaluation(retrieval, config, config.val_frequency, names)


def recipe_tasks() -> dict[str, type[RecognisedTask]]:
    return {kind: resolve_name(path) for kind, path in RECIPE_TASKS.items()}


def open_recognised(
    path: str, config: CommonOptions, team: Team, kind: str | None = None, flag: str = "--data"
) -> Task:
    """`kind` is a choice of `eval --task`. Without it the data decides, though `--val-data` never has classes."""
    if not kind and path.startswith(DATASET):
        kind = "retrieval"
    for name, task_class in recipe_tasks().items():
        if kind in (None, name) and (task := task_class.for_data(path, config, team, flag=flag, is_asked=bool(kind))):
            return task
    if not kind and (flag == "--val-data" or team.on_main(lambda: is_for_retrieval(path, config))):
        kind = "retrieval"
    return RetrievalTask.open(path, config, team) if kind == "retrieval" else ZeroShotTask.open(path, config, team)


def _zero_shot_sets(paths: str | None) -> dict[str, str]:
    """By the prefix of their metrics, which for several sets has each one's file or folder name."""
    if not paths or "::" not in paths:
        return {"zeroshot": paths or ""}
    sets: dict[str, str] = {}
    for path in filter(None, paths.split("::")):
        prefix = "zeroshot_" + re.sub(r"\W+", "_", place_of(path).stem).strip("_")
        numbered = (f"{prefix}_{number}" for number in itertools.count(2))
        sets[next(name for name in itertools.chain([prefix], numbered) if name not in sets)] = path
    return sets


def _logged_names(task: ZeroShotTask) -> dict[str, str]:
    if task.data.is_multilabel:
        return {task.main_metric: task.main_metric}
    top5 = {"acc5": "top5"} if len(task.data.class_names) >= 5 else {}
    return {"acc1": "top1", **top5, "mean_per_class_recall": "mean_per_class_recall"}
