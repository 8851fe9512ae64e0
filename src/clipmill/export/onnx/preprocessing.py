"""`preprocessing.json` and `onnx_encoder.py`, which turn images and texts into the graphs' inputs."""

import inspect
import re
from importlib import import_module

import numpy as np
from PIL import Image

from clipmill.contracts import Json
from clipmill.errors import InputError
from clipmill.export.onnx import onnx_encoder
from clipmill.export.onnx.tokenizer import standalone_tokenizer
from clipmill.models.built_model import BuiltModel
from clipmill.models.from_transformers import BuiltFromTransformers

FORMAT_VERSION = 1
_TOO_LONG = " ".join(map(str, range(600)))  # of different words, to show which are dropped
_TEXTS = ["a", "", " It's 12.5 O'CLOCK,\n  snake_case (ok)?", "\u201cnaïve\u201d café &amp; 한국어 猫", _TOO_LONG]
_GREY_LEVELS = 2.5  # on some processors torchvision resizes in floating point, which rounds each pass otherwise
_CONVNEXT_CROPS_BELOW = 384


def settings_of(built: BuiltModel) -> Json:
    preprocess, is_open_clips = built.preprocess, not isinstance(built, BuiltFromTransformers)
    image = {name: preprocess[name] for name in ("size", "resize_mode", "interpolation", "mean", "std")}
    image |= {"resize_to": preprocess["size"], "rounding": "open_clip", "fill_color": preprocess.get("fill_color", 0)}
    if image["interpolation"] == "random":  # in training only
        image["interpolation"] = "bicubic"
    if isinstance(built, BuiltFromTransformers):
        image |= _resize_of(built) | {"rounding": "transformers"}
    text = {"context_length": built.tokenizer.context_length, "unescape_html": is_open_clips}
    return {"format_version": FORMAT_VERSION, "image": image, "text": text}


def require_same_inputs(built: BuiltModel) -> None:
    settings = settings_of(built)
    tokens = onnx_encoder.input_ids(_TEXTS, standalone_tokenizer(built.tokenizer), settings["text"]["unescape_html"])
    for text, ours, theirs in zip(_TEXTS, tokens.tolist(), built.tokenizer(_TEXTS).tolist(), strict=True):
        if ours != theirs:
            raise InputError(
                f"A tokenizer.json cannot express this model's tokenizer: it would split {text[:40]!r} differently. "
                "Export in another --format."
            )
    height, width = built.preprocess["size"]
    tolerance = _GREY_LEVELS / 255 / min(built.preprocess["std"])
    for shape in ((2 * height + 3, width + 5), (height // 2 + 1, width)):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
        pixels, expected = onnx_encoder.pixel_values(image, settings["image"]), built.transform(image).numpy()
        if pixels.shape != expected.shape or not np.abs(pixels - expected).max() <= tolerance:
            raise InputError(
                "preprocessing.json cannot express how this model's image processor resizes, crops and normalizes "
                "images. Export in another --format."
            )


def encoder_source() -> str:
    """With the source of the few modules that it takes from clipmill in place of their imports."""

    def source(line: re.Match[str]) -> str:
        return f"\n{inspect.getsource(import_module(line[1]))}\n"

    return re.sub(r"^from (clipmill\S+) import .*\n", source, inspect.getsource(onnx_encoder), flags=re.MULTILINE)


def _resize_of(built: BuiltFromTransformers) -> Json:
    processor = built.image_processor
    size = dict(processor.size)
    if not (side := size.get("shortest_edge")):
        return {"resize_to": [size["height"], size["width"]]}
    if not (share := getattr(processor, "crop_pct", None)):
        return {"resize_to": [side, side]}
    if side < _CONVNEXT_CROPS_BELOW:
        return {"resize_to": [int(side / share)] * 2}
    return {"resize_to": [side, side], "resize_mode": "squash"}
