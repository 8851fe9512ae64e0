"""Between transformers' image processors and open_clip's preprocessing settings."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from clipmill.contracts import Json
from clipmill.errors import InputError
from clipmill.options.model import ModelOptions
from clipmill.towers.patches import naflex_preprocess

ImageProcessor = Any  # transformers has a class for each model, with no common attributes
FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}


def preprocess_of(processor: ImageProcessor) -> Json:
    """What training needs. Evaluation calls the processor itself."""
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else (0.0, 1.0)
    return {
        **_size_of(processor),
        "mean": [mean] * 3 if isinstance(mean, int | float) else list(mean),
        "std": [std] * 3 if isinstance(std, int | float) else list(std),
        "interpolation": "bilinear" if processor.resample == FILTERS["bilinear"] else "bicubic",
        "resize_mode": "shortest" if "shortest_edge" in _sides(processor.size) else "squash",
    }


def cuts_patches(processor: ImageProcessor) -> bool:
    return type(processor).__name__.startswith("Siglip2")


def _size_of(processor: ImageProcessor) -> Json:
    if cuts_patches(processor):
        return naflex_preprocess(processor.max_num_patches, processor.patch_size)
    size = _sides(processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size)
    return {"size": (size.get("height") or size["shortest_edge"], size.get("width") or size["shortest_edge"])}


def apply_image_options(processor: ImageProcessor, options: ModelOptions, side: int | None) -> None:
    if not hasattr(processor, "size") or getattr(processor, "do_flip_channel_order", False):
        raise InputError(
            f"Training cannot prepare images as {type(processor).__name__} does. Choose another image encoder; "
            "timm's go into an open_clip configuration, as its timm_model_name."
        )
    if options.image_resize_mode not in (None, preprocess_of(processor)["resize_mode"]):
        raise InputError("--image-resize-mode cannot change a transformers model. Edit its preprocessor_config.json.")
    processor.image_mean = options.image_mean or getattr(processor, "image_mean", None)
    processor.image_std = options.image_std or getattr(processor, "image_std", None)
    processor.resample = FILTERS.get(options.image_interpolation or "", processor.resample)
    if side:
        factor = side / preprocess_of(processor)["size"][0]
        for name in ("size", "crop_size"):
            if sides := _sides(getattr(processor, name, None)):
                scaled = {key: round(value * factor) for key, value in sides.items()}
                setattr(processor, name, type(getattr(processor, name))(**scaled))


def _sides(size: Mapping[str, int] | None) -> dict[str, int]:
    return {name: value for name, value in dict(size or {}).items() if value}
