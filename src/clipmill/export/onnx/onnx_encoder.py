"""Embeds images and texts with the ONNX model in a folder. Needs only numpy, onnxruntime, pillow and tokenizers<1."""

import html
import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, TypedDict, TypeVar

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Tokenizer

from clipmill.images.aspect import within_aspect
from clipmill.images.visible import visible_rgb

T = TypeVar("T")
ImageInput = str | os.PathLike[str] | Image.Image


class ImageSettings(TypedDict):
    """Resize to `resize_to`, crop or pad the centre to `size`, divide by 255, normalize. Sizes are height, width."""

    size: list[int]
    resize_to: list[int]
    resize_mode: Literal["shortest", "longest", "squash"]
    interpolation: Literal["bicubic", "bilinear"]
    rounding: Literal["open_clip", "transformers"]  # each rounds sizes, offsets and pixels in its own way
    fill_color: int
    mean: list[float]
    std: list[float]


class Encoder:
    """Both methods return unit vectors: a row for each input, or one vector for a single image or text.

    `providers` are onnxruntime's.
    """

    def __init__(self, folder: str | os.PathLike[str], providers: Sequence[str] = ("CPUExecutionProvider",)) -> None:
        folder = Path(folder)
        self.settings = json.loads((folder / "preprocessing.json").read_text(encoding="utf-8"))
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.image_tower = onnxruntime.InferenceSession(str(folder / "image.onnx"), providers=list(providers))
        self.text_tower = onnxruntime.InferenceSession(str(folder / "text.onnx"), providers=list(providers))

    def encode_images(self, images: ImageInput | Iterable[ImageInput], batch_size: int = 64) -> NDArray[np.float32]:
        if isinstance(images, (str, os.PathLike, Image.Image)):
            return self.encode_images([images])[0]
        if not (images := list(images)):
            return self.encode_images([Image.new("RGB", (1, 1))])[:0]
        batches = (np.stack([self._pixels(image) for image in some]) for some in _batched(images, batch_size))
        return np.concatenate([self.image_tower.run(None, {"pixel_values": pixels})[0] for pixels in batches])

    def encode_texts(self, texts: str | Iterable[str], batch_size: int = 64) -> NDArray[np.float32]:
        if isinstance(texts, str):
            return self.encode_texts([texts])[0]
        if not (texts := list(texts)):
            return self.encode_texts(["a"])[:0]
        unescape_html = self.settings["text"]["unescape_html"]
        batches = (input_ids(some, self.tokenizer, unescape_html) for some in _batched(texts, batch_size))
        return np.concatenate([self.text_tower.run(None, {"input_ids": tokens})[0] for tokens in batches])

    def _pixels(self, image: ImageInput) -> NDArray[np.float32]:
        if isinstance(image, Image.Image):
            return pixel_values(image, self.settings["image"])
        with Image.open(image) as opened:
            return pixel_values(opened, self.settings["image"])


def _batched(items: list[T], size: int) -> list[list[T]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def input_ids(texts: Sequence[str], tokenizer: Tokenizer, unescape_html: bool) -> NDArray[np.int64]:
    """The tokenizer does the rest of the cleaning, and pads and truncates."""
    texts = [texts] if isinstance(texts, str) else texts
    cleaned = [html.unescape(html.unescape(text)) if unescape_html else text for text in texts]
    return np.array([each.ids for each in tokenizer.encode_batch(cleaned)], np.int64)


def pixel_values(image: Image.Image, settings: ImageSettings) -> NDArray[np.float32]:
    """RGB x height x width."""
    image = within_aspect(visible_rgb(image), settings["resize_mode"])
    height, width = _resized_sides(image, settings)
    if settings["rounding"] == "open_clip":
        image = image.resize((width, height), Image.Resampling[settings["interpolation"].upper()])
    else:
        columns = _resize_rows(np.asarray(image).swapaxes(0, 1), width, settings["interpolation"])
        image = Image.fromarray(_resize_rows(columns.swapaxes(0, 1), height, settings["interpolation"]))
    rounded: Callable[[float], int] = round if settings["rounding"] == "open_clip" else math.floor
    top, left = (
        (wanted - side) // 2 if wanted > side else -rounded((side - wanted) / 2)
        for side, wanted in zip((height, width), settings["size"], strict=True)
    )
    canvas = Image.new("RGB", (settings["size"][1], settings["size"][0]), (settings["fill_color"],) * 3)
    canvas.paste(image, (left, top))
    return ((np.asarray(canvas) / 255 - settings["mean"]) / settings["std"]).astype(np.float32).transpose(2, 0, 1)


def _resized_sides(image: Image.Image, settings: ImageSettings) -> tuple[int, int]:
    (height, width), mode = settings["resize_to"], settings["resize_mode"]
    if mode == "squash":
        return height, width
    if mode == "shortest" and height == width:
        return height * image.height // min(image.size), width * image.width // min(image.size)
    ratio = (min if mode == "shortest" else max)(image.height / height, image.width / width)
    return max(1, round(image.height / ratio)), max(1, round(image.width / ratio))


def _resize_rows(pixels: NDArray[np.uint8], count: int, interpolation: str) -> NDArray[np.uint8]:
    """As torchvision does it for transformers: with Pillow's filters, but with their weights rounded to 16 bits."""
    if count == len(pixels):
        return pixels
    pixels, scale = np.ascontiguousarray(pixels), len(pixels) / count
    stretch = max(scale, 1)
    reach = stretch * (2 if interpolation == "bicubic" else 1)
    centres = scale * (np.arange(count)[:, None] + 0.5)
    taps = np.maximum(centres - reach + 0.5, 0).astype(int) + np.arange(2 * math.ceil(reach) + 1)
    x = np.abs(taps - centres + 0.5) / stretch
    weights = 1 - x
    if interpolation == "bicubic":
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights = np.where((x * stretch < reach) & (taps < len(pixels)), weights, 0)
    weights /= weights.sum(1, keepdims=True)
    bits = next((bits for bits in range(22) if int(0.5 + weights.max() * 2 ** (bits + 1)) >= 2**15), 22)
    whole = (weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    total = np.full((count, *pixels.shape[1:]), 2 ** (bits - 1), np.int32)
    for rows, factors in zip(np.minimum(taps, len(pixels) - 1).T, whole.T, strict=True):
        total += pixels[rows] * factors[:, None, None]
    return np.clip(total >> bits, 0, 255).astype(np.uint8)
