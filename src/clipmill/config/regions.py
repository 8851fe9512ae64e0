"""The options of the recipes that train on regions, their published defaults, and which recipe takes which."""

from typing import Annotated, Any, Literal

from clipmill.errors import InputError
from clipmill.options.base import Options, changed_among, flag_of, option
from clipmill.options.values import ONE_OR_MORE, Amount, Count, Location, PositiveAmount, PositiveCount, ProperShare

DEFAULT_CANVAS = 512
DEFAULT_BOX_SIDES = (8.0, 1024.0)


class RegionOptions(Options):
    """Regions (--recipe clipself, regionclip or densevlm)"""

    det_image_size: int | None = option(
        None, f"the side of the square that pictures are fitted into (default: {DEFAULT_CANVAS})", ge=1, le=4096
    )
    regions: Literal["grid", "proposals"] | None = option(
        None, "cells of random grids (the default), or the boxes of a COCO file"
    )
    max_boxes: int | None = option(None, "regions of a picture (default: 20; 36 for densevlm)", ge=1, le=1000)
    max_split: int | None = option(None, "rows or columns of a grid (default: 6)", ge=2, le=32)
    min_box_size: Amount | None = option(None, "skip proposals and segments under this squared in area (default: 8)")
    max_box_size: PositiveAmount | None = option(None, "and those over this squared (default: 1024)")
    teacher_view: Literal["crops", "dense"] | None = option(
        None, "what densevlm's teacher embeds (default: dense for a --distill-model, else crops)"
    )
    crop_scale: float | None = option(
        None, "a teacher's crop over the region (default: 1; 1.5 for proposals)", gt=0, le=10
    )
    class_names: Location | None = option(None, "a file with `name,thing` or `name,stuff` a line (default: the data's)")
    class_template: Annotated[tuple[str, ...], ONE_OR_MORE] = option((), "their prompts (default: --template)")
    class_embeddings: Location | None = option(None, "instead, a .npy file with a row for each class")
    teacher_class_embeddings: Location | None = option(None, "the same for densevlm's teacher")
    thing_classes: Count | None = option(None, "for classes without flags: the first N are things, the rest stuff")
    federated_classes: PositiveCount | None = option(None, "the fewest classes in regionclip's loss (default: 100)")
    confidence_threshold: ProperShare | None = option(
        None, "densevlm skips regions unless its teacher is surer than this (default: 0.3)"
    )


class PanopticOptions(Options):
    """Evaluation of regions (a COCO file as --val-data)"""

    val_image_root: Location | None = option(None, "its pictures' folder (default: where COCO keeps them)")
    val_segm_root: Location | None = option(None, "its PNGs' folder (default: the file's name without .json)")
    val_class_embeddings: Location | None = option(None, "a .npy file, in place of its names and --template")


REGION_PLACES = ("class_names", "class_embeddings", "teacher_class_embeddings", *PanopticOptions.model_fields)
EVALUATING_REGIONS = ("det_image_size", "min_box_size", "max_box_size", *PanopticOptions.model_fields)
_SHARED = ("max_boxes", *EVALUATING_REGIONS)
_UNLABELLED = ("regions", "max_split", "teacher_view", "crop_scale")
_CLASSES = ("class_names", "class_template", "class_embeddings")
_OWN = {
    "clipself": (*_SHARED, *_UNLABELLED),
    "regionclip": (*_SHARED, *_CLASSES, "federated_classes"),
    "densevlm": (
        *(*_SHARED, *_UNLABELLED, *_CLASSES),
        *("teacher_class_embeddings", "thing_classes", "confidence_threshold"),
    ),
}
# These recipes read no captions, augment nothing, and keep the text tower as it is.
_FOREIGN = (
    *("aug_cfg", "aug_ramp_start", "aug_ramp_epochs", "force_patch_dropout", "blur_field", "use_bn_sync"),
    *("caption_template", "caption_per_line", "text_key", "json_text_key", "csv_caption_key", "csv_label_key"),
    *("text_lr", "text_layer_decay", "lock_text_unlocked_layers", "lock_text_freeze_layer_norm"),
)


def region_defaults(config: Any) -> dict[str, Any]:
    """Nothing for other recipes. Refuses every option that would have no effect."""
    for name in changed_among(config, (*RegionOptions.model_fields, *PanopticOptions.model_fields)):
        if config.recipe not in (takers := [recipe for recipe, own in _OWN.items() if name in own]):
            raise InputError(f"{flag_of(name)} belongs to --recipe {' or '.join(takers)}. Choose that, or remove it.")
    if config.recipe not in _OWN:
        return {}
    foreign = _FOREIGN + ("distill_model",) * (config.recipe != "densevlm")
    for name in changed_among(config, foreign) + ["siglip"] * bool(config.siglip):
        raise InputError(f"{flag_of(name)} does not apply to --recipe {config.recipe}. Remove it.")
    own = {name: value for name, value in _published(config).items() if name in _OWN[config.recipe]}
    _check_combination(config.model_copy(update={k: v for k, v in own.items() if getattr(config, k) is None}))
    shared = {"lock_text": True, "wd": 0.1, "beta2": 0.999, "eps": 1e-8, "warmup_ratio": 0.05}
    return own | shared | ({} if config.lora_rank else {"lr": 1e-5})


def _published(config: Any) -> dict[str, Any]:
    has_proposals = config.regions == "proposals"
    view = config.teacher_view or ("dense" if config.distill_model else "crops")
    return {
        "det_image_size": DEFAULT_CANVAS,
        "regions": "grid",
        "max_boxes": 36 if config.recipe == "densevlm" else 20,
        "max_split": None if has_proposals else 6,
        "teacher_view": view,
        "crop_scale": None if view == "dense" else 1.5 if has_proposals else 1.0,
        "class_template": config.template,
        "federated_classes": 100,
        "confidence_threshold": 0.3,
    }


def box_sides(config: Any) -> tuple[float, float]:
    smallest, largest = DEFAULT_BOX_SIDES
    return smallest if config.min_box_size is None else config.min_box_size, config.max_box_size or largest


def _check_combination(config: Any) -> None:
    has_val = bool(config.val_data)
    conflicts = {
        "--teacher-view dense does not apply to --recipe clipself, whose teacher sees crops.": (
            config.recipe == "clipself" and config.teacher_view == "dense"
        ),
        "--max-split has no effect with --regions proposals.": config.regions == "proposals" and config.max_split,
        "--crop-scale has no effect with --teacher-view dense.": config.teacher_view == "dense" and config.crop_scale,
        "--min-box-size is over --max-box-size.": box_sides(config)[0] > box_sides(config)[1],
        "--min-box-size and --max-box-size have no effect without --regions proposals or --val-data.": (
            changed_among(config, ("min_box_size", "max_box_size")) and config.regions != "proposals" and not has_val
        ),
        **{
            f"{flag_of(name)} has no effect without --val-data.": getattr(config, name) and not has_val
            for name in PanopticOptions.model_fields
        },
    }
    for message, holds in conflicts.items():
        if holds:
            raise InputError(f"{message} Remove it.")
    if "lock_text" in config.model_fields_set and not config.lock_text:
        raise InputError(f"--no-lock-text does not apply to --recipe {config.recipe}. Remove it.")
