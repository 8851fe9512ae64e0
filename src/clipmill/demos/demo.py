"""What a recipe gives `clipmill demo`."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipmill.config.train_config import TrainConfig
from clipmill.options.yaml_files import shipped_config


@dataclass(frozen=True)
class Demo:
    """The paths that the functions are given are the folder `data/` inside the run folder."""

    settings: str  # a shipped file of options
    places: Callable[[Path], dict[str, Any]]  # the options that name the model and the data
    prepare: Callable[[Path, TrainConfig], None]  # makes whatever of those is not there yet
    metric: str  # the figure that is printed, without `eval/`; a fraction
    headline: str  # what that figure is
    chance: float | None = None
    examples: Callable[[Path, TrainConfig], list[str]] = lambda data, config: []  # lines about the trained model


def once(marker: Path, make: Callable[[], object]) -> None:
    """The folder `marker` is made last, so that work which was cut short is done again."""
    if not marker.exists():
        make()
        marker.mkdir()


def place_model(folder: Path, shipped: str) -> None:
    """Make `folder` a `local-dir:` model with a shipped architecture."""
    shutil.copyfile(shipped_config(shipped), folder / "open_clip_config.json")
