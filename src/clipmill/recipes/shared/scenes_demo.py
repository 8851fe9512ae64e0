"""The default demo: a very small CLIP learns the colours and shapes of drawn scenes from their captions."""

from pathlib import Path

from clipmill.options.base import RawOptions
from clipmill.options.common import CommonOptions
from clipmill.recipes.recipe import Demo
from clipmill.recipes.shared.scenes import CLASS_NAMES, write_scenes
from clipmill.terminal import log

TRAIN_SCENES = 15_000
UNSEEN_SCENES = 1_000


def _places(data: Path) -> RawOptions:
    return {"model": f"local-dir:{data / 'model'}", "train_data": data / "train", "zeroshot_data": data / "unseen"}


def _draw(data: Path) -> None:
    log.info(f"generating {TRAIN_SCENES + UNSEEN_SCENES:,} scenes in {data}")
    write_scenes(data, TRAIN_SCENES, UNSEEN_SCENES)


SCENES_DEMO: Demo[CommonOptions] = Demo(
    settings="demo/train.yaml",
    places=_places,
    draw=_draw,
    metric="zeroshot_top1",
    headline=f"Zero-shot top-1 on {UNSEEN_SCENES:,} unseen scenes",
    chance=1 / len(CLASS_NAMES),
)
