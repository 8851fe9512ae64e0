"""What the region recipes' demos share: scenes of several shapes, and a CLIP that has seen only one at a time."""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import clipmill
from clipmill.config.layers import merge_layers
from clipmill.config.train_config import TrainConfig
from clipmill.data.collages import Collages
from clipmill.data.scenes import CLASS_NAMES, COLOURS, SHAPES
from clipmill.demos.demo import once, place_model
from clipmill.options.yaml_files import read_options, shipped_config
from clipmill.terminal import log

CLOSE_UPS, TRAIN_SCENES, UNSEEN_SCENES = 12_000, 2_000, 300
METRIC = "box_things_top1"
HEADLINE = f"Zero-shot top-1 of the boxes of things in {UNSEEN_SCENES:,} unseen scenes"
_TEMPLATE = "a drawing of a {c}"
_SCENE_SIDE, _CLOSE_UP_SIDE = 96, 32
_OVERSAMPLING = 3


def places(data: Path) -> dict[str, Any]:
    return {
        "model": f"local-dir:{data / 'model'}",
        "pretrained": weights_of(data / "start"),
        "train_data": data / "annotations" / "instances_train.json",
        "val_data": data / "annotations" / "panoptic_unseen.json",
        "template": _TEMPLATE,
    }


def prepare(data: Path, config: TrainConfig) -> None:
    def draw() -> None:
        log.info(f"drawing {CLOSE_UPS:,} close-ups and {TRAIN_SCENES + UNSEEN_SCENES:,} scenes in {data}")
        collages = Collages(CLASS_NAMES, _draw_shape, _SCENE_SIDE, seed="shapes")
        collages.write_close_ups(data / "close-ups", CLOSE_UPS, _CLOSE_UP_SIDE, _TEMPLATE)
        collages.write_scenes(data, "train", TRAIN_SCENES, with_masks=False)
        collages.write_scenes(data, "unseen", UNSEEN_SCENES, with_masks=True)
        collages.write_class_names(data / "classes.txt")

    once(data / "model", draw)
    place_model(data / "model", "demo/open_clip_config.json")
    log.info("training the starting model, a CLIP, on the close-ups")
    train_stage(
        data / "start", "demo/close_ups.yaml", config, model=places(data)["model"], train_data=data / "close-ups"
    )


def train_stage(folder: Path, settings: str, demo: TrainConfig, **options: Any) -> None:
    """A run that the demo's own depends on. Like any other, it resumes, or finds that it is finished."""
    options |= {"output_dir": folder.parent, "name": folder.name, "device": demo.device, "report_to": "none"}
    result = clipmill.train(merge_layers((settings, read_options(shipped_config(settings))), ("", options)))
    if not result.finished:
        raise clipmill.ClipmillError(f"{folder} was stopped at step {result.step:,}. The same command continues.")


def weights_of(folder: Path) -> Path:
    return folder / "checkpoints" / "epoch_latest.pt"


def _draw_shape(draws: random.Random, size: int) -> tuple[int, Image.Image]:
    label, half = draws.randrange(len(CLASS_NAMES)), size * _OVERSAMPLING / 2
    colour, shape = CLASS_NAMES[label].split()
    outline = Image.new("L", (size * _OVERSAMPLING,) * 2)
    ImageDraw.Draw(outline).polygon([((1 + x) * half, (1 + y) * half) for x, y in SHAPES[shape]], fill=255)
    thing = Image.new("RGB", (size, size), tuple(channel + draws.randint(-15, 10) for channel in COLOURS[colour]))
    thing.putalpha(outline.reduce(_OVERSAMPLING))
    return label, thing
