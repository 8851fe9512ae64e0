"""The region recipes' demos: scenes of several shapes, and a CLIP that has seen only one at a time."""

import random
from dataclasses import replace
from pathlib import Path

from PIL import Image, ImageDraw

from clipmill.options.base import RawOptions
from clipmill.recipes.recipe import Demo, Stage
from clipmill.recipes.regions.collages import Collages
from clipmill.recipes.regions.options import RegionOptions
from clipmill.recipes.shared.scenes import CLASS_NAMES, COLOURS, SHAPES
from clipmill.terminal import log

CLOSE_UPS, TRAIN_SCENES, UNSEEN_SCENES = 12_000, 2_000, 300
_TEMPLATE = "a drawing of a {c}"
_SCENE_SIDE, _CLOSE_UP_SIDE = 96, 32
_OVERSAMPLING = 3


def _places(data: Path) -> dict[str, object]:
    return {
        "model": f"local-dir:{data / 'model'}",
        "pretrained": _weights_of(data / "start"),
        "train_data": data / "annotations" / "instances_train.json",
        "val_data": data / "annotations" / "panoptic_unseen.json",
        "template": _TEMPLATE,
    }


def _draw(data: Path) -> None:
    log.info(f"generating {CLOSE_UPS:,} close-ups and {TRAIN_SCENES + UNSEEN_SCENES:,} scenes in {data}")
    collages = Collages(CLASS_NAMES, _draw_shape, _SCENE_SIDE, seed="shapes")
    collages.write_close_ups(data / "close-ups", CLOSE_UPS, _CLOSE_UP_SIDE, _TEMPLATE)
    collages.write_scenes(data, "train", TRAIN_SCENES, with_masks=False)
    collages.write_scenes(data, "unseen", UNSEEN_SCENES, with_masks=True)
    collages.write_class_names(data / "classes.txt")


def _stages(data: Path) -> list[Stage]:
    options = {"model": _places(data)["model"], "train_data": data / "close-ups"}
    return [Stage("the starting model, a CLIP, on the close-ups", "start", "demo/close_ups.yaml", options)]


def _places_with_teacher(data: Path) -> RawOptions:
    teacher = {"distill_model": _places(data)["model"], "distill_pretrained": _weights_of(data / "teacher")}
    return _places(data) | teacher | {"class_names": data / "classes.txt"}


def _stages_with_teacher(data: Path) -> list[Stage]:
    """As published, DenseVLM's teacher is one that CLIPSelf has tuned."""
    options = _places(data) | {"val_data": None}
    return [*_stages(data), Stage("the teacher, with CLIPSelf", "teacher", "demo/clipself.yaml", options)]


def _weights_of(folder: Path) -> Path:
    return folder / "checkpoints" / "epoch_latest.pt"


def _draw_shape(draws: random.Random, size: int) -> tuple[int, Image.Image]:
    label, half = draws.randrange(len(CLASS_NAMES)), size * _OVERSAMPLING / 2
    colour, shape = CLASS_NAMES[label].split()
    outline = Image.new("L", (size * _OVERSAMPLING,) * 2)
    ImageDraw.Draw(outline).polygon([((1 + x) * half, (1 + y) * half) for x, y in SHAPES[shape]], fill=255)
    thing = Image.new("RGB", (size, size), tuple(channel + draws.randint(-15, 10) for channel in COLOURS[colour]))
    thing.putalpha(outline.reduce(_OVERSAMPLING))
    return label, thing


CLIPSELF_DEMO: Demo[RegionOptions] = Demo(
    settings="demo/clipself.yaml",
    places=_places,
    draw=_draw,
    metric="box_things_top1",
    headline=f"Zero-shot top-1 of the boxes of things in {UNSEEN_SCENES:,} unseen scenes",
    stages=_stages,
)
REGIONCLIP_DEMO = replace(CLIPSELF_DEMO, settings="demo/regionclip.yaml")
DENSEVLM_DEMO = replace(
    CLIPSELF_DEMO, settings="demo/densevlm.yaml", places=_places_with_teacher, stages=_stages_with_teacher
)
