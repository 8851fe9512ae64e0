"""Scale presets: files of options that lie under all others."""

import os
from pathlib import Path
from typing import Any

from clipmill.config.layers import merge_layers
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError, did_you_mean
from clipmill.options.base import RawOptions
from clipmill.options.common import CommonOptions
from clipmill.options.optimization import TIMM
from clipmill.options.yaml_files import read_options, shipped_config

# DataComp's names for a scale's numbers, and ours.
_DATACOMP_KEYS = {
    "batch_size": "global_batch_size",
    "learning_rate": "lr",
    "train_num_samples": "total_samples",
    "warmup": "warmup",
    "model": "model",
    "beta2": "beta2",
}
_FOR_CONVNEXT = {"aug_cfg": {"use_timm": True, "scale": (0.33, 1.0), "re_prob": 0.35}, "grad_clip_norm": 5}


def available_scales() -> list[str]:
    """The names that `--scale` takes, besides a file's."""
    return sorted(path.stem for path in shipped_config("").glob("*.yaml"))


def get_scale_config(scale: str | os.PathLike[str]) -> dict[str, Any]:
    """A preset's numbers under DataComp's names; `batch_size` is global, and `train_num_samples` the run's length."""
    return in_datacomp_terms(merge_layers(_preset(os.fspath(scale))))


def in_datacomp_terms(config: CommonOptions) -> dict[str, object]:
    return {theirs: getattr(config, ours) for theirs, ours in _DATACOMP_KEYS.items()}


def with_scale(config: TrainConfig) -> TrainConfig:
    """Take what was left open from the preset, if there is one."""
    # A run's own config.yaml leaves nothing open, and must outlive the user's preset file.
    is_from_a_run = config.name and config.global_batch_size and config.read_run and (config.eps or TIMM in config.opt)
    if not config.scale or (is_from_a_run and os.path.isabs(config.scale) and not os.path.exists(config.scale)):
        return config
    given = config.model_dump(include=config.model_fields_set)
    if config.max_steps or config.total_samples:
        given.pop("epochs", None)
    preset = _preset(config.scale)
    model = given.get("model") or preset[1].get("model") or ""
    is_convnext = "convnext" in str(model).rpartition("/")[2].lower()
    return merge_layers(("", _FOR_CONVNEXT if is_convnext else {}), preset, ("", given))


def _preset(scale: str) -> tuple[str, RawOptions]:
    names = available_scales()
    path = shipped_config(f"{scale}.yaml") if scale in names else Path(scale).expanduser()
    if not path.is_file():
        raise InputError(
            f"--scale {scale} is neither a file nor one of {', '.join(names)}.{did_you_mean(scale, names)}"
        )
    if not (options := read_options(path)):
        raise InputError(f"--scale {scale} is empty. Write `option: value` lines in it.")
    if "learning_rate" in options:  # written in DataComp's terms
        options = {_DATACOMP_KEYS.get(key, key): None if value == "None" else value for key, value in options.items()}
        options = {"num_checkpoints": 5, "wandb_project_name": "datanet"} | options
    return str(path), options
