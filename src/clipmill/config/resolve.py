"""Filling in the options whose defaults depend on other options."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from clipmill.config.caption_model import with_caption_model
from clipmill.config.defaults import recipe_family, with_job_defaults
from clipmill.config.regions import REGION_PLACES
from clipmill.config.scales import available_scales, with_scale
from clipmill.config.train_config import DEFINING_OPTIONS, TrainConfig
from clipmill.errors import InputError
from clipmill.options.base import flag_of
from clipmill.options.common import DEFAULT_BATCH_SIZE
from clipmill.options.import_paths import is_import_path, with_absolute_file
from clipmill.options.paths import absolute, absolute_model
from clipmill.storage.urls import Place, is_url, is_within, place_of

_PLACES = (
    *("output_dir", "remote_sync", "index_cache", "cache_dir", "subset", "data_root", "word_vectors"),
    *("zeroshot_data", "imagenet_val", "imagenet_v2", *REGION_PLACES),
)


def resolve(config: TrainConfig) -> TrainConfig:
    """Fill in the preset and the defaults, check the options, make paths absolute, and choose the name."""
    config = with_job_defaults(_with_joined_name(with_scale(config)))
    _check(config)
    is_vit = "vit" in config.model.lower()
    changes = _absolute_paths(config) | {
        "beta2": (0.98 if is_vit else 0.999) if config.beta2 is None else config.beta2,
        "eps": config.eps or (1e-6 if is_vit else 1e-8),
        "name": config.name or _default_name(with_absolute_paths(config)),
    }
    added = ["wandb"] * config.report_to_wandb + ["tensorboard"] * config.report_to_tb
    changes |= {"report_to": tuple(dict.fromkeys([*config.report_to, *added]))}
    changes |= {"report_to_wandb": False, "report_to_tb": False}
    if config.delete_previous_checkpoint and config.keep_checkpoints is None:
        changes["keep_checkpoints"] = 2
    return config.model_copy(update=changes)


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    return config.model_copy(update=_absolute_paths(config))


def run_folder(config: TrainConfig) -> Place:
    assert config.name, "the options are not resolved"
    return place_of(config.output_dir) / config.name


def upsampling_factors(config: TrainConfig) -> list[float] | None:
    if config.train_data_upsampling_factors is None:
        return None
    sources = len((config.train_data or "").split("::"))
    try:
        factors = [float(part) for part in config.train_data_upsampling_factors.split("::")]
    except ValueError:
        factors = []
    if len(factors) != sources or not all(0 <= factor < 1e12 for factor in factors) or not any(factors):
        raise InputError(
            f"--train-data-upsampling-factors {config.train_data_upsampling_factors}: give {sources} "
            "number(s) joined by ::, one for each source of --train-data, none negative and not all zero."
        )
    return factors


def _with_joined_name(config: TrainConfig) -> TrainConfig:
    """Two encoders stand in for `--model`, which then only names them."""
    if recipe_family(config) == "caption":
        return with_caption_model(config)
    if not config.vision_model and not config.text_model:
        return config
    if not config.vision_model or not config.text_model:
        raise InputError("--vision-model and --text-model go together. Give both.")
    label = "+".join(os.path.basename(name.rstrip("/")) for name in (config.vision_model, config.text_model))
    if "model" in config.model_fields_set and "+" not in config.model and not config.scale:
        raise InputError("Give --model, or --vision-model with --text-model, but not both.")
    return config.model_copy(update={"model": label})


def _check(config: TrainConfig) -> None:
    if not config.train_data:
        raise InputError("Give --train-data (or --data-dir): tar shards, a table, or a folder of pictures.")
    upsampling_factors(config)
    for first, second in (("max_steps", "total_samples"), ("epochs_cooldown", "cooldown_steps")):
        if getattr(config, first) is not None and getattr(config, second) is not None:
            raise InputError(f"Give {flag_of(first)} or {flag_of(second)}, not both.")
    if config.lr_scheduler == "const-cooldown" and config.epochs_cooldown is None and config.cooldown_steps is None:
        raise InputError("--lr-scheduler const-cooldown needs --epochs-cooldown or --cooldown-steps.")
    fields = config.json_text_key.split(";") if config.json_text_key else []
    if len(config.json_text_key_probs or ()) > len(fields):
        raise InputError("--json-text-key-probs has more numbers than --json-text-key has fields.")
    if config.remote_sync and is_url(config.output_dir):
        raise InputError("--remote-sync mirrors a local run, and --output-dir is in a bucket already. Give only one.")


def _absolute_paths(config: TrainConfig) -> dict[str, Any]:
    paths = {}
    for name in ("train_data", "val_data"):
        if value := getattr(config, name):
            paths[name] = "::".join(absolute(part.strip()) for part in value.split("::"))
    for name in _PLACES:
        if value := getattr(config, name):
            paths[name] = absolute(value)
    if config.scale and config.scale not in available_scales():
        paths["scale"] = absolute(config.scale)
    if config.resume != "latest":
        paths["resume"] = absolute(config.resume)
    # A tag such as `openai` has neither a folder nor an extension.
    for name in ("pretrained", "distill_pretrained"):
        if re.search(r"[/.]", value := getattr(config, name) or ""):
            paths[name] = absolute(value)
    if config.distill_model:
        paths["distill_model"] = absolute_model(config.distill_model)
    for name in ("vision_model", "text_model", "tokenizer"):
        if (value := getattr(config, name)) and value != "words":
            place = value if value.startswith("local-dir:") else f"hf:{value.removeprefix('hf:')}"
            paths[name] = absolute_model(place).removeprefix("hf:")
    for name in ("recipe", "encoder", "decoder", "tokenizer"):
        if is_import_path(value := paths.get(name) or getattr(config, name) or ""):
            paths[name] = with_absolute_file(value)
    return paths | {"model": absolute_model(config.model)}


def _default_name(config: TrainConfig) -> str:
    if config.scale:
        return f"{Path(config.scale).stem}_scale"
    # Options at their defaults stay out of the hash, so that options added later do not rename a run.
    defining = config.model_dump(mode="json", include=set(DEFINING_OPTIONS), exclude_defaults=True)
    if config.global_batch_size is None:
        defining["rank_batch_size"] = (config.batch_size or DEFAULT_BATCH_SIZE) * config.accum_freq
    label = re.sub(r"[^\w.-]+", "-", re.split(r"[/:]", config.model)[-1]).strip(".-") or "run"

    def name_for(options: dict[str, Any]) -> str:
        return f"{label}-{hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:8]}"

    name = name_for(defining)
    if config.resume == "latest" or is_within(place_of(config.resume), place_of(config.output_dir) / name):
        return name
    return name_for(defining | {"resume": config.resume})
