"""What `--model` and `--pretrained` mean for a captioner, which may start from a run or do without a model."""

import os
from pathlib import Path
from typing import Any

from clipmill.config.captioning import DECODER_LABEL, EXPORTED_WEIGHTS
from clipmill.config.layers import merge_layers
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.options.common import ModelOptions
from clipmill.options.yaml_files import read_options

_LATEST = "checkpoints/epoch_latest.pt"
# A run's `tokenizer` may be an import path, which only the user may name.
_NOT_INHERITED = {"tokenizer", "pretrained", "pretrained_image"}


def with_caption_model(config: TrainConfig) -> TrainConfig:
    changes: dict[str, Any] = {}
    if (run := Path(config.model).expanduser()).joinpath("config.yaml").is_file():
        changes = _model_of_run(run, config)
    elif "model" not in config.model_fields_set and (source := config.vision_model or config.encoder):
        changes["model"] = os.path.basename(source.rstrip("/")).rpartition(":")[2] + DECODER_LABEL
    for name in (EXPORTED_WEIGHTS, _LATEST) if config.pretrained else ():
        if (file := Path(config.pretrained or "", name).expanduser()).is_file():
            changes["pretrained"] = str(file)
    return config.model_copy(update=changes)


def _model_of_run(run: Path, config: TrainConfig) -> dict[str, Any]:
    file = run / "config.yaml"
    stored = merge_layers((str(file), read_options(file)))
    if not (run / _LATEST).is_file():
        raise InputError(f"{run} has no {_LATEST}. Give a run that has saved a checkpoint.")
    if config.pretrained:
        raise InputError(f"--model {run} is a run, and brings its own weights. Remove --pretrained.")
    if stored.text_model:
        raise InputError(f"{run} joins two encoders. Export it with --format transformers, and give --model hf:EXPORT.")
    inherited = ModelOptions.model_fields.keys() - _NOT_INHERITED - config.model_fields_set | {"model"}
    return {name: getattr(stored, name) for name in inherited} | {"pretrained": str(run / _LATEST)}
