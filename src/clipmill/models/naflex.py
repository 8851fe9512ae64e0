"""NaFlex models: what their architecture and preprocessing say, and their evaluation transforms.

Both have a key `naflex`, with the `seq_len` and `patch_size` of evaluation. Without it, images have a fixed size.
"""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import open_clip
import torch
from open_clip.naflex_convert import apply_naflex_vision_config
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from clipmill.config.naflex import training_seq_lens
from clipmill.contracts import Batch, Json
from clipmill.errors import InputError
from clipmill.images.aspect import squashed_to
from clipmill.images.visible import visible_rgb
from clipmill.models.image_processors import FILTERS, ImageProcessor
from clipmill.options.base import refuse_changed
from clipmill.options.model import ModelOptions
from clipmill.towers.patches import as_patches, naflex_preprocess, pad_patches, patched_size
from clipmill.towers.tower import LibraryModule

NAFLEX = "naflex"
_LENGTH_WITHOUT_A_STATED_ONE = 1024
_MOST_PIXELS_ALONG_A_PATCH = 256


def takes_patches(architecture: Json) -> bool:
    return NAFLEX in architecture


def with_open_clip_naflex(architecture: Json, options: ModelOptions, place: str) -> Json:
    """Converted as open_clip does it. An export of ours says in its preprocessing that it takes patches."""
    exported = _exported_shape(place)
    if options.use_naflex or options.force_naflex_vision:
        apply_naflex_vision_config(architecture)
    vision = architecture["vision_cfg"]
    if options.force_naflex_patch_interp or options.naflex_patch_sizes:
        vision["naflex_patch_interp"] = True
    if options.use_naflex or exported:
        own = {"seq_len": vision.get("image_seq_len") or _LENGTH_WITHOUT_A_STATED_ONE, "patch_size": None}
        architecture[NAFLEX] = own | exported
        if options.naflex_patch_sizes:
            architecture[NAFLEX]["patch_size"] = options.naflex_patch_sizes[0]
    return at_forced_length(architecture, options)


def open_clip_conversion(options: ModelOptions) -> Json:
    """The arguments with which `create_model` builds that architecture."""
    return {
        "force_naflex_vision": options.use_naflex or options.force_naflex_vision,
        "force_naflex_patch_interp": options.force_naflex_patch_interp or bool(options.naflex_patch_sizes),
    }


def at_forced_length(architecture: Json, options: ModelOptions) -> Json:
    if not takes_patches(architecture):
        cure = "Add --use-naflex, which converts open_clip's ViT and EVA towers, or remove it"
        refuse_changed(options, ("naflex_seq_lens", "naflex_patch_sizes"), f"needs a NaFlex model. {cure}.")
        return architecture
    refuse_changed(options, ["force_image_size"], "does not apply to a NaFlex model. Use --naflex-seq-lens.")
    length = max(options.naflex_seq_lens or [architecture[NAFLEX]["seq_len"]])
    return architecture | {NAFLEX: architecture[NAFLEX] | {"seq_len": length}}


def without_naflex(settings: Json) -> Json:
    """An architecture or a preprocessing, as the libraries take it."""
    return {name: value for name, value in settings.items() if name != NAFLEX}


def open_clip_shape(architecture: Json, model: LibraryModule) -> tuple[int, int]:
    """The sequence length and the patch size of evaluation."""
    height, width = model.visual.trunk.get_patch_size()
    if height != width:
        raise InputError(f"NaFlex needs square patches, and this model's are {height} x {width}. Remove --use-naflex.")
    return architecture[NAFLEX]["seq_len"], architecture[NAFLEX]["patch_size"] or height


def largest_shape(seq_len: int, patch_size: int, options: ModelOptions) -> Json:
    """The preprocessing of the training step that needs the most memory, given that of evaluation."""
    return naflex_preprocess(
        max(training_seq_lens(options) or [seq_len]), max(options.naflex_patch_sizes or [patch_size])
    )


def largest_size(preprocess: Json, options: ModelOptions) -> list[int]:
    """In pixels, of any model's training images. No NaFlex image has a longer short side."""
    return (largest_shape(**preprocess[NAFLEX], options=options) if NAFLEX in preprocess else preprocess)["size"]


def resized_patches(preprocess: Json, image: Image.Image) -> Tensor:
    """open_clip's evaluation resize, in uint8."""
    shape = preprocess[NAFLEX]
    image = _of_bounded_length(image, shape["seq_len"])
    height, width = patched_size(image.height, image.width, **shape)
    resample = FILTERS.get(preprocess["interpolation"], FILTERS["bicubic"])
    resized = image.resize((width, height), resample)
    return as_patches(torch.from_numpy(np.array(resized)), shape["patch_size"])


def open_clip_inputs(preprocess: Json, image: Image.Image) -> Batch:
    """What open_clip's own NaFlex evaluation gives its model for one image, padded so that it can be stacked."""
    shape, settings = preprocess[NAFLEX], open_clip.transform.PreprocessCfg(**without_naflex(preprocess))
    factory = open_clip.transform.naflex_eval_transform_v2(settings)
    parts = factory(shape["seq_len"], shape["patch_size"], False)(_of_bounded_length(image, shape["seq_len"]))
    grid = parts["patches"].unflatten(0, (parts["patch_coord"][-1] + 1).tolist())
    padded = pad_patches([grid], shape["seq_len"])
    return {name: padded[name][0] for name in parts}


def processor_inputs(processor: ImageProcessor, image: Image.Image) -> Batch:
    inputs = processor(images=_of_bounded_length(image, processor.max_num_patches), return_tensors="pt")
    return {name: tensor[0] for name, tensor in inputs.items()}


def processed_patches(processor: ImageProcessor, image: Image.Image) -> Tensor:
    inputs, size = processor_inputs(processor, image), processor.patch_size
    down, across = inputs["spatial_shapes"].tolist()
    return inputs["pixel_values"][: down * across].view(down, across, size, size, 3)


def stacked_inputs(
    transform: Callable[[Image.Image], Tensor | Batch], images: list[Image.Image], device: torch.device | str
) -> Tensor | Batch:
    """For a model's own `encode_image`, whether or not it takes patches."""
    batch = default_collate(list(map(transform, images)))
    return batch.to(device) if isinstance(batch, Tensor) else {name: part.to(device) for name, part in batch.items()}


def _of_bounded_length(image: Image.Image, seq_len: int) -> Image.Image:
    """So that resizing takes bounded memory. What is shortened is one line of patches either way."""
    image = visible_rgb(image)
    return squashed_to(image, seq_len * max(min(image.size), _MOST_PIXELS_ALONG_A_PATCH))


def _exported_shape(place: str) -> Json:
    if not place.startswith("local-dir:"):
        return {}
    settings = json.loads(Path(place.removeprefix("local-dir:"), "open_clip_config.json").read_bytes())
    return (settings.get("preprocess_cfg") or {}).get(NAFLEX, {})
