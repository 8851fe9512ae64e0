"""A very small captioner learns to say what is in drawn scenes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clipmill.config.captioning import SearchOptions
from clipmill.config.resolve import run_folder
from clipmill.config.train_config import TrainConfig
from clipmill.data.scenes import BACKGROUNDS, CLASS_NAMES, described_scenes
from clipmill.demos.demo import Demo, once, place_model
from clipmill.shards.writer import write_shards
from clipmill.terminal import log

_TRAIN_SCENES = 15_000
_UNSEEN_SCENES = 1_000
_LOOSE_PICTURES = 8


def _places(data: Path) -> dict[str, Any]:
    return {"model": f"local-dir:{data / 'model'}", "train_data": data / "train", "val_data": data / "unseen"}


def _loose_scenes(data: Path) -> dict[Path, Mapping[str, bytes]]:
    return {data / "pictures" / f"{key}.jpg": scene for key, scene in described_scenes("unseen", _LOOSE_PICTURES)}


def _prepare(data: Path, config: TrainConfig) -> None:
    def draw() -> None:
        log.info(f"drawing {_TRAIN_SCENES + _UNSEEN_SCENES:,} scenes in {data}")
        write_shards(data / "train", described_scenes("train", _TRAIN_SCENES), shard_size=5000)
        write_shards(data / "unseen", described_scenes("unseen", _UNSEEN_SCENES), shard_size=5000)
        (data / "pictures").mkdir(exist_ok=True)
        for path, scene in _loose_scenes(data).items():
            path.write_bytes(scene["jpg"])

    once(data / "model", draw)
    place_model(data / "model", "demo/open_clip_config.json")


def _describe_pictures(data: Path, config: TrainConfig) -> list[str]:
    from clipmill.models.captioning.building import import_paths
    from clipmill.run.captioning import caption_pictures

    options = TrainConfig(
        model=str(run_folder(config)), **config.model_dump(include={"device", *SearchOptions.model_fields})
    )
    scenes, allowed = _loose_scenes(data), list(import_paths(config).values())
    lines = [f"Some of them, from: clipmill caption {options.model} {data / 'pictures'}"]
    for path, caption, _ in caption_pictures(options, list(map(str, scenes)), ema=False, allowed=allowed):
        truth = scenes[Path(path)]["txt"].decode()
        lines.append(f"  {Path(path).name}  {caption}" + f"  (it is {truth})" * (caption != truth))
    return lines


DEMO = Demo(
    settings="demo/caption.yaml",
    places=_places,
    prepare=_prepare,
    metric="val_exact_match",
    headline=f"Exactly right captions for {_UNSEEN_SCENES:,} unseen scenes",
    chance=1 / (len(CLASS_NAMES) * len(BACKGROUNDS)),
    examples=_describe_pictures,
)
