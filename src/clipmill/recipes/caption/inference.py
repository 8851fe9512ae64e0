"""Describing pictures with a finished model."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from clipmill.distributed import join_world
from clipmill.engine.precision import autocast, compute_dtype
from clipmill.errors import DamagedSampleError, InputError
from clipmill.images.decode import decode_image
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import is_generative
from clipmill.options.optimization import DEFAULT_BATCH_SIZE
from clipmill.recipes.caption.assembly import BuiltCaptioner
from clipmill.recipes.caption.from_coca import as_captioner
from clipmill.recipes.caption.options import CaptionOptions
from clipmill.sources.image_files import read_picture


class Described(NamedTuple):
    path: str
    caption: str
    reason: str  # why it has none, if so


def describer(built: BuiltModel, config: CaptionOptions, device: torch.device) -> Callable[[Tensor], list[str]]:
    """From a batch of transformed pictures to their captions."""
    if isinstance(built, BuiltCaptioner):
        model, tokenizer = built.model, built.tokenizer
    elif is_generative(built.architecture):
        model, tokenizer = as_captioner(built, config.model)
    else:
        raise InputError(f"{config.model} has no decoder. Train one: clipmill train --recipe caption --model ...")
    search = model.to(device).eval().search(config)

    def describe(images: Tensor) -> list[str]:
        with torch.no_grad(), autocast(device, compute_dtype(config.precision)):
            return [tokenizer.decode(row) for row in search(model.encode_image(images.to(device)))]

    return describe


def batch_size_of(config: CaptionOptions) -> int:
    return config.batch_size or max(1, DEFAULT_BATCH_SIZE // config.beam_size)


def caption_pictures(built: BuiltModel, config: CaptionOptions, paths: Sequence[str | bytes]) -> Iterator[Described]:
    """In order, a batch at a time. An image that is given as bytes is named by its number."""
    batch_size, transform = batch_size_of(config), built.transform
    with join_world(config.device) as world:
        describe = describer(built, config, world.device)
        for top in range(0, len(paths), batch_size):
            images, reasons = [], []
            for path in paths[top : top + batch_size]:
                try:
                    data = path if isinstance(path, bytes) else read_picture(path)
                    images.append(transform(Image.fromarray(decode_image(data, config.max_image_pixels))))
                    reasons.append("")
                except DamagedSampleError as error:
                    reasons.append(str(error))
            captions = iter(describe(torch.stack(images)) if images else ())
            for number, reason in enumerate(reasons, start=top):
                name = path if isinstance(path := paths[number], str) else f"image {number}"
                yield Described(name, "" if reason else next(captions), reason)
