"""Describing pictures with a finished model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from PIL import Image

from clipmill.distributed import join_world
from clipmill.errors import DamagedSampleError, InputError
from clipmill.images.decode import decode_image
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import is_generative
from clipmill.options.common import DEFAULT_BATCH_SIZE
from clipmill.recipes.caption.assembly import BuiltCaptioner
from clipmill.recipes.caption.from_coca import as_captioner
from clipmill.recipes.caption.options import CaptionOptions
from clipmill.sources.image_files import read_picture


class Described(NamedTuple):
    path: str
    caption: str
    reason: str  # why it has none, if so


def caption_pictures(built: BuiltModel, config: CaptionOptions, paths: Sequence[str]) -> Iterator[Described]:
    """In order, a batch at a time."""
    if isinstance(built, BuiltCaptioner):
        model, tokenizer = built.model, built.tokenizer
    elif is_generative(built.architecture):
        model, tokenizer = as_captioner(built, config.model)
    else:
        raise InputError(f"{config.model} has no decoder. Train one: clipmill train --recipe caption --model ...")
    batch_size, transform = config.batch_size or max(1, DEFAULT_BATCH_SIZE // config.beam_size), built.transform
    with join_world(config.device) as world:
        search = model.to(world.device).eval().search(config)
        for top in range(0, len(paths), batch_size):
            images, reasons = [], []
            for path in paths[top : top + batch_size]:
                try:
                    images.append(transform(Image.fromarray(decode_image(read_picture(path), config.max_image_pixels))))
                    reasons.append("")
                except DamagedSampleError as error:
                    reasons.append(str(error))
            with torch.no_grad():
                rows = iter(search(model.encode_image(torch.stack(images).to(world.device))) if images else ())
            for path, reason in zip(paths[top : top + batch_size], reasons, strict=True):
                yield Described(path, "" if reason else tokenizer.decode(next(rows)), reason)
