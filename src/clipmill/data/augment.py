"""Training augmentation: open_clip's, but driven by each sample's seed, and in uint8 where it can be."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional as colour

from clipmill.config.naflex import PatchShape
from clipmill.contracts import Json
from clipmill.data.ramp import weakened
from clipmill.images.crop import Box, crop_box, shaped_like
from clipmill.images.decode import Pixels
from clipmill.options.data import Augmentation
from clipmill.towers.patches import as_patches, patched_size


def resized_crop(pixels: Pixels, box: Box, size: tuple[int, int], interpolation: str) -> Tensor:
    """Channels first in shape, last in memory: the layout for which torch has a fast uint8 kernel."""
    rows = pixels[None, box.top : box.top + box.height, box.left : box.left + box.width]
    crop = torch.from_numpy(np.ascontiguousarray(rows)).permute(0, 3, 1, 2)  # torch's own copy is byte by byte
    # Each direction's pass clips its overshoot, so their order shows at sharp edges. This is Pillow's order.
    if box.height - size[0] > max(0, 2 * (box.width - size[1])):
        crop = F.interpolate(crop, (size[0], box.width), mode=interpolation, antialias=True)
    return F.interpolate(crop, size, mode=interpolation, antialias=True)[0]


class Augment:
    """Gives height x width x RGB: uint8, or with `use_timm` normalised floats, since timm erases after that.

    For a NaFlex model it keeps the aspect ratio, and gives a grid of patches.
    """

    def __init__(self, settings: Augmentation, preprocess: Json) -> None:
        self._settings = settings
        self._size = tuple(preprocess["size"])
        self._interpolation = "bilinear" if preprocess["interpolation"] == "bilinear" else "bicubic"
        self._preprocess = {name: value for name, value in preprocess.items() if name != "naflex"}
        self._naflex: Json | None = preprocess.get("naflex")
        self._timm = self._timm_transform()

    def __call__(self, pixels: Pixels, seed: int) -> Tensor:
        image = self._augmented(pixels, seed)
        return as_patches(image, self._naflex["patch_size"]) if self._naflex else image

    def _augmented(self, pixels: Pixels, seed: int) -> Tensor:
        if self._timm is not None:
            with global_seed(seed):
                return self._timm(Image.fromarray(pixels)).permute(1, 2, 0)
        settings, draws = self._settings, random.Random(seed)
        height, width, _ = pixels.shape
        box = crop_box(width, height, shaped_like(width, height, settings) if self._naflex else settings, draws)
        size = patched_size(box.height, box.width, **self._naflex) if self._naflex else self._size
        image = resized_crop(pixels, box, size, self._interpolation)
        if settings.color_jitter_prob and draws.random() < settings.color_jitter_prob:
            assert isinstance(settings.color_jitter, tuple)
            image = _jitter(image, settings.color_jitter, draws)
        if settings.gray_scale_prob and draws.random() < settings.gray_scale_prob:
            image = colour.rgb_to_grayscale(image, num_output_channels=3)
        return image.permute(1, 2, 0)

    def at_strength(self, strength: float) -> Self:
        weaker = copy.copy(self)
        weaker._settings = weakened(self._settings, strength)
        weaker._timm = weaker._timm_transform()
        return weaker

    def at_shape(self, shape: PatchShape) -> Self:
        assert self._naflex, "only a NaFlex model's images have a sequence length"
        shaped = copy.copy(self)
        shaped._naflex = {"seq_len": shape.seq_len, "patch_size": shape.patch_size or self._naflex["patch_size"]}
        shaped._timm = shaped._timm_transform()
        return shaped

    def _timm_transform(self) -> Callable[[Image.Image], Tensor] | None:
        if not self._settings.use_timm:
            return None
        preprocess = open_clip.transform.PreprocessCfg(**self._preprocess)
        settings = self._settings.model_dump() | {"naflex": bool(self._naflex)}
        made = open_clip.transform.image_transform_v2(preprocess, is_train=True, aug_cfg=settings)
        return made(self._naflex["seq_len"], self._naflex["patch_size"]) if self._naflex else made


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """For other libraries' code, which draws from the global generators."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _jitter(image: Tensor, strengths: Sequence[float], draws: random.Random) -> Tensor:
    *gains, hue = strengths
    adjustments = (colour.adjust_brightness, colour.adjust_contrast, colour.adjust_saturation, colour.adjust_hue)
    amounts = [*(draws.uniform(max(0, 1 - gain), 1 + gain) for gain in gains), draws.uniform(-hue, hue)]
    picture = colour.to_pil_image(image)  # Pillow's versions are the reference, and the quicker ones
    for which in sorted(range(4), key=lambda _: draws.random()):
        if strengths[which]:
            picture = adjustments[which](picture, amounts[which])
    return colour.pil_to_tensor(picture)
