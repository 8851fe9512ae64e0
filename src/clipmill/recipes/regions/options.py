"""The options of the recipes that train on regions, and their published defaults."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from clipmill.errors import InputError
from clipmill.options.base import Defaults, RawOptions, option, refuse_changed, require_together
from clipmill.options.common import CommonOptions
from clipmill.options.data import CAPTION_TABLE_OPTIONS
from clipmill.options.values import Amount, Count, FilePath, PositiveAmount, PositiveCount, ProperShare, Texts
from clipmill.recipes.regions.clipself_flags import FLAGS, from_clipself_flags
from clipmill.recipes.shared.options import TeacherOptions

DEFAULT_CANVAS = 512
DEFAULT_BOX_SIDES = (8.0, 1024.0)
PANOPTIC_FILES = ("val_image_root", "val_segm_root", "val_class_embeddings")
_OF_UNLABELLED_REGIONS = ("regions", "max_split", "teacher_view", "crop_scale")
_OF_CLASSES = ("class_names", "class_template", "class_embeddings")
_OF_A_JUDGE = ("teacher_class_embeddings", "thing_classes", "confidence_threshold", *TeacherOptions.model_fields)
# These recipes read no captions, augment nothing, and keep the text tower as it is.
_NOT_APPLICABLE = (
    *("aug_cfg", "aug_ramp_start", "aug_ramp_epochs", "force_patch_dropout", "blur_field", "use_bn_sync"),
    *("caption_template", "caption_per_line", "text_key", "json_text_key", "csv_caption_key", "csv_label_key"),
    *("scaled_decoding", "views"),
    *CAPTION_TABLE_OPTIONS,
    *("text_lr", "text_layer_decay", "lock_text_unlocked_layers", "lock_text_freeze_layer_norm"),
)


class RegionOptions(TeacherOptions, CommonOptions):
    """Those of all three recipes, each of which leaves some unused."""

    det_image_size: int | None = option(
        None,
        "Side in pixels of the square canvas that images are fitted into. It is rounded to whole cells of the "
        f"feature map (default: {DEFAULT_CANVAS})",
        ge=1,
        le=4096,
    )
    regions: Literal["grid", "proposals"] | None = option(
        None, "Take regions from random grids (the default), or from the boxes of a COCO file"
    )
    max_boxes: int | None = option(
        None,
        "Maximum number of regions in one image. They are drawn at random, except that regionclip takes the first "
        "(default: 20, or 36 for densevlm)",
        ge=1,
        le=1000,
    )
    max_split: int | None = option(None, "Maximum number of rows or columns of a random grid (default: 6)", ge=2, le=32)
    min_box_size: Amount | None = option(
        None,
        "Skip proposals and evaluated segments whose area is less than that of a square with this side, in pixels "
        "(default: 8)",
    )
    max_box_size: PositiveAmount | None = option(
        None,
        "Skip proposals and evaluated segments whose area is more than that of a square with this side, in pixels "
        "(default: 1024)",
    )
    teacher_view: Literal["crops", "dense"] | None = option(
        None,
        "How the teacher embeds a region: by pooling its own dense features, which suits a teacher that CLIPSelf has "
        "tuned, or from a crop, which any model can do (default: dense for a separate teacher, otherwise crops)",
    )
    crop_scale: float | None = option(
        None, "Size of the teacher's crop relative to the region (default: 1, or 1.5 for proposals)", gt=0, le=10
    )
    train_blocks: PositiveCount | None = option(
        None, "Train only the image tower's last N blocks (default: all blocks)"
    )
    class_names: FilePath | None = option(
        None,
        "File of class names, with a `name,thing` or `name,stuff` line for each (default: the dataset's categories)",
    )
    class_template: Texts = option((), "Prompt templates for the class names (default: --template)")
    class_embeddings: FilePath | None = option(
        None, "A .npy file with an embedding for each class, in place of prompts"
    )
    teacher_class_embeddings: FilePath | None = option(None, "A .npy file with the teacher's class embeddings")
    thing_classes: Count | None = option(
        None, "If the classes are not marked as thing or stuff, the first N are things and the rest are stuff"
    )
    federated_classes: PositiveCount | None = option(
        None, "Minimum number of classes in one step of the federated loss (default: 100)"
    )
    confidence_threshold: ProperShare | None = option(
        None, "Skip regions unless the teacher's confidence is above this (default: 0.3)"
    )
    val_image_root: FilePath | None = option(
        None, "Folder of the images of a COCO validation file (default: COCO's layout)", defines_run=False
    )
    val_segm_root: FilePath | None = option(
        None,
        "Folder of the panoptic PNGs of a COCO validation file (default: the file's name without .json)",
        defines_run=False,
    )
    val_class_embeddings: FilePath | None = option(
        None,
        "A .npy file with the class embeddings for a COCO validation file, in place of names and --template",
        defines_run=False,
    )

    unused: ClassVar[Sequence[str]] = ()
    also_reads = ("template",)
    foreign_flags = FLAGS

    @classmethod
    def translated(cls, layer: RawOptions) -> RawOptions:
        return from_clipself_flags(layer)

    @classmethod
    def own_options(cls) -> list[str]:
        return [name for name in super().own_options() if name not in cls.unused]

    @classmethod
    def recipe_defaults(cls, config: Self) -> Defaults:
        not_applicable = f"does not apply to --recipe {config.recipe}. Remove it."
        refuse_changed(config, _NOT_APPLICABLE, not_applicable)
        if config.siglip and not config.pretrained:  # weights with a logit bias need it to load
            raise InputError(f"--siglip {not_applicable}")
        if "lock_text" in config.model_fields_set and not config.lock_text:
            raise InputError(f"--no-lock-text {not_applicable}")
        require_together(config, {"distill_pretrained": "distill_model"} | dict.fromkeys(PANOPTIC_FILES, "val_data"))
        defaults = {name: value for name, value in _published(config).items() if name not in cls.unused}
        _check_combination(config.model_copy(update={k: v for k, v in defaults.items() if getattr(config, k) is None}))
        defaults |= {"lock_text": True, "wd": 0.1, "beta2": 0.999, "eps": 1e-8, "warmup_ratio": 0.05}
        if not config.lora_rank:
            defaults["lr"] = 1e-5
        return defaults


class ClipSelfOptions(RegionOptions):
    """CLIPSelf: dense features learn what the model sees in crops, with no labels"""

    unused = (*_OF_CLASSES, *_OF_A_JUDGE, "federated_classes")


class RegionClipOptions(RegionOptions):
    """RegionCLIP: dense features learn the classes of labelled boxes"""

    unused = (*_OF_UNLABELLED_REGIONS, *_OF_A_JUDGE)


class DenseVlmOptions(RegionOptions):
    """DenseVLM: dense features learn the classes that a teacher sees in regions"""

    unused = ("federated_classes",)


def box_sides(config: RegionOptions) -> tuple[float, float]:
    smallest, largest = DEFAULT_BOX_SIDES
    return smallest if config.min_box_size is None else config.min_box_size, config.max_box_size or largest


def _published(config: RegionOptions) -> Defaults:
    has_proposals = config.regions == "proposals"
    view = config.teacher_view or ("dense" if config.distill_model else "crops")
    crop_scale = 1.5 if has_proposals else 1.0
    return {
        "det_image_size": DEFAULT_CANVAS,
        "regions": "grid",
        "max_boxes": 36 if config.recipe == "densevlm" else 20,
        "max_split": None if has_proposals else 6,
        "teacher_view": view,
        "crop_scale": None if view == "dense" else crop_scale,
        "class_template": config.template,
        "federated_classes": 100,
        "confidence_threshold": 0.3,
    }


def _check_combination(config: RegionOptions) -> None:
    if config.recipe == "clipself" and config.teacher_view == "dense":
        raise InputError(
            "--teacher-view dense does not apply to --recipe clipself, whose teacher sees crops. Remove it."
        )
    if config.train_blocks and (config.lock_image or config.unfreeze_blocks is not None):
        raise InputError("Give only one of --train-blocks, --lock-image and --unfreeze-blocks.")
    if config.regions == "proposals" and config.max_split:
        raise InputError("--max-split has no effect with --regions proposals. Remove it.")
    if config.teacher_view == "dense" and config.crop_scale:
        raise InputError("--crop-scale has no effect with --teacher-view dense. Remove it.")
    smallest, largest = box_sides(config)
    if smallest > largest:
        raise InputError("--min-box-size is over --max-box-size. Remove it.")
    if config.regions != "proposals" and not config.val_data:
        reason = "has no effect without --regions proposals or --val-data. Remove it."
        refuse_changed(config, ("min_box_size", "max_box_size"), reason)
