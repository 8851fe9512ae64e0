"""Defaults that depend on the job: a pretrained model takes a gentler rate, and a recipe has settings of its own."""

from pathlib import Path
from typing import Any

from clipmill.config.captioning import caption_defaults, refuse_caption_options, refuse_coca_options
from clipmill.config.regions import region_defaults
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.options.base import flag_of
from clipmill.options.import_paths import DATASET, is_import_path

_GROUP_OPTIONS = ("group_key", "groups_per_batch", "items_per_group", "temperature")
_CONTRASTIVE_OPTIONS = ("distill_model", "subset", "stream", "train_data_upsampling_factors", "blur_field")


def recipe_family(config: TrainConfig) -> str:
    """The recipe of ours whose options and defaults apply."""
    return (config.recipe_like or "contrastive") if is_import_path(config.recipe) else config.recipe


def with_job_defaults(config: TrainConfig) -> TrainConfig:
    _check_parameters(config)
    family = config.model_copy(update={"recipe": recipe_family(config)})
    return _with_defaults(family).model_copy(update={"recipe": config.recipe})


def _with_defaults(config: TrainConfig) -> TrainConfig:
    defaults = _for_fine_tuning(config) if is_pretrained(config) else {}
    if config.recipe == "supcon":
        defaults |= _for_groups(config)
    elif given := [name for name in _GROUP_OPTIONS if getattr(config, name) is not None]:
        raise InputError(f"{flag_of(given[0])} belongs to --recipe supcon. Add that, or remove it.")
    if config.recipe == "caption":
        defaults |= caption_defaults(config)
    else:
        refuse_caption_options(config)
    if config.recipe not in ("contrastive", "caption"):
        refuse_coca_options(config)
    defaults |= region_defaults(config) | ({"opt": "muon"} if config.fast else {})
    if "warmup" in config.model_fields_set:
        defaults.pop("warmup_ratio", None)
    config = config.model_copy(update={k: v for k, v in defaults.items() if k not in config.model_fields_set})
    _check_what_trains(config)
    return config


def is_pretrained(config: TrainConfig) -> bool:
    """Whether the whole model starts from trained weights."""
    kind, _, place = config.model.partition(":")
    if config.pretrained or config.vision_model or kind == "hf-hub":
        return True
    if kind in ("hf", "local-dir") and Path(place).expanduser().is_dir():
        return any(path.suffix in (".safetensors", ".bin", ".pth") for path in Path(place).expanduser().glob("**/*"))
    return kind == "hf"


def _for_fine_tuning(config: TrainConfig) -> dict[str, Any]:
    rate = 2e-4 if config.lora_rank else 5e-5 if config.vision_model else 1e-5
    return {"lr": rate, "warmup_ratio": 0.05}


def _for_groups(config: TrainConfig) -> dict[str, Any]:
    if given := [name for name in _CONTRASTIVE_OPTIONS if getattr(config, name)]:
        raise InputError(f"{flag_of(given[0])} does not apply to --recipe supcon. Remove it.")
    items = config.items_per_group or 2
    groups = config.groups_per_batch or (config.global_batch_size or 32 * items) // items
    if groups < 2 or config.global_batch_size not in (None, groups * items):
        raise InputError(
            "The batch is --groups-per-batch (at least 2) times --items-per-group. Drop --global-batch-size."
        )
    defaults = {"items_per_group": items, "groups_per_batch": groups, "global_batch_size": groups * items}
    defaults |= {"lock_text": True}
    settings: dict[str, Any] = {
        "temperature": 0.07,
        "wd": 0.01,
        "grad_clip_norm": 1.0,
        "warmup_ratio": 0.05,
        "export": "native",
    }
    settings |= {} if config.lora_rank else {"lr": 1e-5}
    settings |= {"unfreeze_blocks": 2} if is_pretrained(config) and not (config.lock_image or config.lora_rank) else {}
    return defaults | settings


def _check_parameters(config: TrainConfig) -> None:
    if not is_import_path(config.recipe) and (config.recipe_args or config.recipe_like):
        raise InputError(f"--recipe-args and --recipe-like go with an import path, not --recipe {config.recipe}.")
    for name in ("train_data", "val_data"):
        if getattr(config, f"{name}_args") and DATASET not in (getattr(config, name) or ""):
            raise InputError(f"{flag_of(name)}-args has no effect without {flag_of(name)} {DATASET}IMPORT_PATH.")


def _check_what_trains(config: TrainConfig) -> None:
    if config.lock_image and config.unfreeze_blocks is not None:
        raise InputError("Give --lock-image or --unfreeze-blocks, not both.")
    needs = {"lock_image_unlocked_groups": "lock_image", "lock_text_unlocked_layers": "lock_text"}
    needs |= {
        "lock_image_freeze_bn_stats": "lock_image",
        "lora_alpha": "lora_rank",
        "distill_pretrained": "distill_model",
    }
    for name, needed in needs.items():
        if getattr(config, name) and not getattr(config, needed):
            raise InputError(f"{flag_of(name)} has no effect without {flag_of(needed)}. Add that, or remove it.")
    if not config.lr and (config.image_lr or config.text_lr):
        raise InputError("--image-lr and --text-lr follow the schedule of --lr, which must then be above 0.")
