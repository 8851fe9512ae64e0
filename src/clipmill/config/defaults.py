"""Defaults that depend on the job: a pretrained model takes a lower learning rate, and each recipe has its own."""

from collections.abc import Collection

from clipmill.config.imported_options import with_imported_options
from clipmill.config.layers import ALTERNATIVES
from clipmill.config.model_folders import model_in_folder
from clipmill.config.train_config import RECIPE_OPTIONS, TrainConfig
from clipmill.errors import InputError
from clipmill.options.base import Defaults, Options, changed_among, flag_of, require_together
from clipmill.options.common import CommonOptions
from clipmill.options.derived import is_pretrained, recipe_family
from clipmill.options.import_paths import DATASET, is_import_path


def with_job_defaults(config: TrainConfig, imported: type[Options] | None) -> TrainConfig:
    """`imported` are the options of a recipe from outside, whose defaults go before those of its family."""
    _check_parameters(config)
    recipe, family = config.recipe, recipe_family(config)
    _refuse_options_of_others(config, family, imported.model_fields if imported else ())
    config = with_imported_options(config, imported).model_copy(update={"recipe": family})
    group = RECIPE_OPTIONS[family]
    config = config.model_copy(update=group.model_changes(config))
    config = config.model_copy(update=model_in_folder(config))
    defaults = _for_fine_tuning(config) | group.recipe_defaults(config)
    if config.fast:
        defaults["opt"] = "muon"
    if imported:
        own = imported.recipe_defaults(config)
        defaults = _without(defaults, own) | own
    left_open = _without(defaults, config.model_fields_set)
    config = config.model_copy(update=left_open | {"recipe": recipe})
    _check_what_trains(config)
    return config


def _without(defaults: Defaults, given: Collection[str]) -> Defaults:
    """Nor those that say what a given one says, in another unit."""
    replaced = {*given, *(name for names in ALTERNATIVES if not names.isdisjoint(given) for name in names)}
    return {name: value for name, value in defaults.items() if name not in replaced}


def _refuse_options_of_others(config: TrainConfig, family: str, imported: Collection[str]) -> None:
    taken = {*RECIPE_OPTIONS[family].own_options(), *CommonOptions.model_fields, *imported}
    for name in changed_among(config, [name for name in TrainConfig.model_fields if name not in taken]):
        owners = [recipe for recipe, group in RECIPE_OPTIONS.items() if name in group.own_options()]
        belongs = f"{flag_of(name)} belongs to --recipe {' or '.join(owners)}"
        if name not in RECIPE_OPTIONS[owners[0]].tolerated:
            raise InputError(f"{belongs}, and does not apply to --recipe {family}. Change the recipe, or remove it.")


def _for_fine_tuning(config: CommonOptions) -> Defaults:
    if not is_pretrained(config):
        return {}
    if config.lora_rank:
        return {"lr": 2e-4, "warmup_ratio": 0.05}
    return {"lr": 5e-5 if config.vision_model else 1e-5, "warmup_ratio": 0.05}


def _check_parameters(config: CommonOptions) -> None:
    if not is_import_path(config.recipe) and (config.recipe_args or config.recipe_like):
        raise InputError(f"--recipe-args and --recipe-like go with an import path, not --recipe {config.recipe}.")
    for name in ("train_data", "val_data"):
        if getattr(config, f"{name}_args") and DATASET not in (getattr(config, name) or ""):
            raise InputError(f"{flag_of(name)}-args has no effect without {flag_of(name)} {DATASET}IMPORT_PATH.")


def _check_what_trains(config: CommonOptions) -> None:
    if config.lock_image and config.unfreeze_blocks is not None:
        raise InputError("Give --lock-image or --unfreeze-blocks, not both.")
    needs = {
        "lock_image_unlocked_groups": "lock_image",
        "lock_text_unlocked_layers": "lock_text",
        "lock_image_freeze_bn_stats": "lock_image",
        "lora_alpha": "lora_rank",
    }
    require_together(config, needs)
    if not config.lr and (config.image_lr or config.text_lr):
        raise InputError("--image-lr and --text-lr follow the schedule of --lr, which must then be above 0.")
