"""The command line of CLIPSelf's own trainer, in clipmill's options."""

from clipmill.errors import InputError
from clipmill.options.base import RawOptions, flag_of
from clipmill.terminal import log

_DATASET_TYPES = {
    "grid_distill": {"recipe": "clipself", "regions": "grid"},
    "proposals_distill": {"recipe": "clipself", "regions": "proposals"},
    "region_clip": {"recipe": "regionclip"},
}
_ALIASES = {
    "embed_path": "val_class_embeddings",
    "train_embed_path": "class_embeddings",
    "min_size": "min_box_size",
    "max_size": "max_box_size",
}
# The only value that each may have, if any, and why it is not needed.
_NEEDLESS = {
    "test_type": ("coco_panoptic", "a panoptic file is recognised"),
    "extract_type": ("v2", "regions are always pooled from the dense features"),
    "downsample_factor": (None, "it follows from the model"),
}
FLAGS = (*_ALIASES, *_NEEDLESS)
_CANVAS, _UNLOCKED_BLOCKS = 1024, 3  # its defaults


def from_clipself_flags(layer: RawOptions) -> RawOptions:
    """Other options are passed on as they are."""
    is_its_data = str(layer.get("dataset_type")) in _DATASET_TYPES
    if not is_its_data and layer.keys().isdisjoint(_NEEDLESS):  # a user's recipe may have a --max-size
        return layer
    options = {_ALIASES.get(name, name): value for name, value in layer.items()}
    for name, (only, reason) in _NEEDLESS.items():
        if (value := options.pop(name, None)) is not None:
            if only and value != only:
                raise InputError(f"{flag_of(name)} {value} is not supported; only {only} is.")
            log.info(f"note: {flag_of(name)} is not needed: {reason}.")
    if not is_its_data:
        return options
    method: dict[str, object] = {"det_image_size": _CANVAS, **_DATASET_TYPES[options.pop("dataset_type")]}
    if named := options.get("method_type") or options.get("recipe"):
        method["recipe"] = named
    options = method | options
    _translate_locks(options)
    _translate_weights(options)
    if _is_above_one(options.get("alpha")):  # its way to say that nothing is blended
        del options["alpha"]
    return options


def _translate_locks(options: dict[str, object]) -> None:
    """Its unlocked groups are blocks, without the final norm and the projection."""
    options.pop("lock_image_freeze_bn_stats", None)  # these recipes always do
    blocks = options.pop("lock_image_unlocked_groups", _UNLOCKED_BLOCKS)
    if options.pop("lock_image", None):
        options.setdefault("train_blocks", blocks)
    elif "train_blocks" not in options:
        options.setdefault("unfreeze_blocks", -1)


def _translate_weights(options: dict[str, object]) -> None:
    """It gives a file of weights as `--cache-dir`, and has names of its own for EVA's models."""
    if (model := str(options.get("model"))).startswith(("EVA01-CLIP-", "EVA02-CLIP-")):
        options["model"] = model.replace("-CLIP-", "-")
    if options.get("pretrained") == "eva":
        if "cache_dir" not in options:
            raise InputError("--pretrained eva needs EVA's weights as --cache-dir. Or name a tag or a file.")
        options["pretrained"] = options.pop("cache_dir")
    elif options.get("cache_dir", "") == options.get("pretrained"):
        del options["cache_dir"]
    elif options.get("pretrained") == "openai":
        options.setdefault("force_quick_gelu", True)


def _is_above_one(value: object) -> bool:
    try:
        return float(str(value)) > 1
    except ValueError:
        return False
