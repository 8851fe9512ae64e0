"""The options of the commands that fill a store."""

import re
from collections.abc import Collection
from typing import Literal

from clipmill.config.layers import merge_layers, refuse_unknown
from clipmill.config.resolve import with_absolute_paths
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.options.base import RawOptions, refuse_changed
from clipmill.options.data import CAPTION_TABLE_OPTIONS, READING_OPTIONS, LoaderOptions
from clipmill.options.model import ModelOptions

LayoutName = Literal["datacomp", "clip-retrieval"]
StoreDtype = Literal["float32", "float16"]
# Those of `train` that say which samples there are, and where they are cached.
SOURCE_OPTIONS = tuple(
    dict.fromkeys(
        [*READING_OPTIONS, "caption_per_line", "train_data_args", "subset", "stream", *LoaderOptions.model_fields]
    )
)
_NOT_FOR_INFERENCE = ("model", "pretrained_image", "force_patch_dropout")
_OF_VIEWS = ("aug_cfg", "blur_field", "json_text_key_probs")
EMBED_OPTIONS = (
    *(name for name in ModelOptions.model_fields if name not in _NOT_FOR_INFERENCE),
    *SOURCE_OPTIONS,
    *CAPTION_TABLE_OPTIONS,
    *("views", *_OF_VIEWS),
    *("batch_size", "device", "precision", "fast_towers", "deterministic", "cache_dir", "rank_timeout"),
)


def store_config(model: str, data: str, options: RawOptions, allowed: Collection[str]) -> TrainConfig:
    """Checks the options, and reads no data. The precision is float32 unless it is given."""
    refuse_unknown(options, allowed, {})
    named = {"model": model, "train_data": data}
    config = with_absolute_paths(merge_layers(("", {"precision": "fp32"}), ("", {**options, **named})))
    if not config.views:
        refuse_changed(config, _OF_VIEWS, "has no effect without --views. Add that, or remove it.")
    if config.aug_cfg.use_timm and config.aug_cfg.re_prob:
        raise InputError("--aug-cfg re_prob depends on the resolution, and so cannot be stored. Remove it.")
    return config


def check_arch(layout: str | None, arch: str | None) -> None:
    if arch and layout != "datacomp":
        raise InputError("--arch has no effect without --layout datacomp. Add that, or remove it.")
    if arch and not re.fullmatch(r"\w+", arch):
        raise InputError(f"--arch {arch} cannot be part of a column's name. Use letters and digits, as in l14.")
