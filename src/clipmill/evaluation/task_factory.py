"""The evaluations that options ask for."""

from clipmill.config.train_config import TrainConfig
from clipmill.evaluation.imagenet import open_imagenet
from clipmill.evaluation.panoptic import PanopticTask
from clipmill.evaluation.retrieval import RECALLS, RetrievalTask
from clipmill.evaluation.same_group import SameGroupTask
from clipmill.evaluation.task import RunEvaluation, Task
from clipmill.evaluation.zeroshot import ZeroShotTask
from clipmill.options.import_paths import DATASET
from clipmill.sources.coco import read_coco
from clipmill.sources.outfits import holds_groups
from clipmill.sources.purpose import is_for_retrieval
from clipmill.sources.records import Team


def open_zero_shot_tasks(config: TrainConfig, team: Team) -> list[RunEvaluation]:
    evaluations = []
    for prefix, path, open_task in (
        ("zeroshot", config.zeroshot_data, ZeroShotTask.open),
        ("imagenet", config.imagenet_val, open_imagenet),
        ("imagenet_v2", config.imagenet_v2, open_imagenet),
    ):
        if path:
            task = open_task(path, config, team)
            names = {key: f"{prefix}_{name}" for key, name in _logged_names(task).items()}
            evaluations.append(RunEvaluation(task, config, config.zeroshot_frequency, names))
    return evaluations


def open_tasks(config: TrainConfig, team: Team) -> list[RunEvaluation]:
    evaluations = open_zero_shot_tasks(config, team)
    if config.val_data:
        retrieval = RetrievalTask.open(config.val_data, config, team)
        names = {key: f"val_{key}" for key in (retrieval.main_metric, *RECALLS, "loss")}
        evaluations.append(RunEvaluation(retrieval, config, config.val_frequency, names))
    return evaluations


def open_recognised(path: str, config: TrainConfig, team: Team, kind: str | None = None) -> Task:
    """`kind` is `classification`, `retrieval`, `groups` or `regions`; without it, the data decides."""
    if kind == "regions" or (not kind and read_coco(path, config.csv_encoding)):
        root = config.val_image_root or config.data_root
        return PanopticTask.open(path, config.model_copy(update={"val_image_root": root}))
    kind = kind or ("retrieval" if path.startswith(DATASET) else None)
    if kind == "groups" or (not kind and (config.group_key or team.on_main(lambda: holds_groups(path, config)))):
        return SameGroupTask.open(path, config, team)
    is_retrieval = kind == "retrieval" if kind else team.on_main(lambda: is_for_retrieval(path, config))
    return RetrievalTask.open(path, config, team) if is_retrieval else ZeroShotTask.open(path, config, team)


def _logged_names(task: ZeroShotTask) -> dict[str, str]:
    if task.data.is_multilabel:
        return {task.main_metric: task.main_metric}
    top5 = {"acc5": "top5"} if len(task.data.class_names) >= 5 else {}
    return {"acc1": "top1", **top5, "mean_per_class_recall": "mean_per_class_recall"}
