"""A very small CLIP learns the colours and shapes of drawn scenes from their captions."""

from pathlib import Path
from typing import Any

from clipmill.config.train_config import TrainConfig
from clipmill.data.scenes import CLASS_NAMES, write_scenes
from clipmill.demos.demo import Demo, once, place_model
from clipmill.terminal import log

_TRAIN_SCENES = 15_000
_UNSEEN_SCENES = 1_000


def _places(data: Path) -> dict[str, Any]:
    return {"model": f"local-dir:{data / 'model'}", "train_data": data / "train", "zeroshot_data": data / "unseen"}


def _prepare(data: Path, config: TrainConfig) -> None:
    def draw() -> None:
        log.info(f"drawing {_TRAIN_SCENES + _UNSEEN_SCENES:,} scenes in {data}")
        write_scenes(data, _TRAIN_SCENES, _UNSEEN_SCENES)

    once(data / "model", draw)
    place_model(data / "model", "demo/open_clip_config.json")


DEMO = Demo(
    settings="demo/train.yaml",
    places=_places,
    prepare=_prepare,
    metric="zeroshot_top1",
    headline=f"Zero-shot top-1 on {_UNSEEN_SCENES:,} unseen scenes",
    chance=1 / len(CLASS_NAMES),
)
