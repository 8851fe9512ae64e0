"""A CLIP's cells learn from a list of classes and, as published, a teacher that CLIPSelf has tuned."""

from pathlib import Path
from typing import Any

from clipmill.config.train_config import TrainConfig
from clipmill.demos import regions
from clipmill.demos.demo import Demo
from clipmill.terminal import log


def _places(data: Path) -> dict[str, Any]:
    shared = regions.places(data)
    teacher = {"distill_model": shared["model"], "distill_pretrained": regions.weights_of(data / "teacher")}
    return shared | teacher | {"class_names": data / "classes.txt"}


def _prepare(data: Path, config: TrainConfig) -> None:
    regions.prepare(data, config)
    log.info("training the teacher, with CLIPSelf")
    regions.train_stage(data / "teacher", "demo/clipself.yaml", config, **regions.places(data) | {"val_data": None})


DEMO = Demo("demo/densevlm.yaml", _places, _prepare, regions.METRIC, regions.HEADLINE)
