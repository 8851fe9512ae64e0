"""A very small captioner learns to say what is in drawn scenes."""

from collections.abc import Mapping
from pathlib import Path

from clipmill.models.built_model import BuiltModel
from clipmill.options.base import RawOptions
from clipmill.options.derived import run_folder
from clipmill.recipes.caption.inference import caption_pictures
from clipmill.recipes.caption.options import CaptionOptions
from clipmill.recipes.recipe import Demo
from clipmill.recipes.shared.scenes import BACKGROUNDS, CLASS_NAMES, described_scenes
from clipmill.recipes.shared.scenes_demo import TRAIN_SCENES, UNSEEN_SCENES
from clipmill.shards.writer import write_shards
from clipmill.terminal import log

_LOOSE_PICTURES = 8


def _places(data: Path) -> RawOptions:
    return {"model": f"local-dir:{data / 'model'}", "train_data": data / "train", "val_data": data / "unseen"}


def _loose_scenes(data: Path) -> dict[Path, Mapping[str, bytes]]:
    return {data / "pictures" / f"{key}.jpg": scene for key, scene in described_scenes("unseen", _LOOSE_PICTURES)}


def _draw(data: Path) -> None:
    log.info(f"generating {TRAIN_SCENES + UNSEEN_SCENES:,} scenes in {data}")
    write_shards(data / "train", described_scenes("train", TRAIN_SCENES), shard_size=5000)
    write_shards(data / "unseen", described_scenes("unseen", UNSEEN_SCENES), shard_size=5000)
    (data / "pictures").mkdir(exist_ok=True)
    for path, scene in _loose_scenes(data).items():
        path.write_bytes(scene["jpg"])


def _describe_pictures(data: Path, config: CaptionOptions, built: BuiltModel) -> list[str]:
    scenes = _loose_scenes(data)
    lines = [f"Some of them, from: clipmill caption {run_folder(config)} {data / 'pictures'}"]
    for path, caption, _ in caption_pictures(built, config, list(map(str, scenes))):
        truth = scenes[Path(path)]["txt"].decode()
        correction = "" if caption == truth else f"  (it is {truth})"
        lines.append(f"  {Path(path).name}  {caption}{correction}")
    return lines


CAPTION_DEMO = Demo(
    settings="demo/caption.yaml",
    places=_places,
    draw=_draw,
    metric="val_exact_match",
    headline=f"Exactly right captions for {UNSEEN_SCENES:,} unseen scenes",
    chance=1 / (len(CLASS_NAMES) * len(BACKGROUNDS)),
    examples=_describe_pictures,
)
