"""Image-caption pairs: from records to tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from clipmill.config.naflex import PatchShape, training_seq_lens
from clipmill.contracts import Batch, Json
from clipmill.data.augment import Augment
from clipmill.data.tokenization import tokenize
from clipmill.images.crop import describe_crop, shaped_like
from clipmill.options.common import CommonOptions
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Record
from clipmill.towers.adapters import stack_images
from clipmill.towers.tower import Collate, TextTokenizer

Pair = tuple[Tensor, str, int]  # an image, its caption and their seed


@dataclass(frozen=True)
class PairTransform:
    augment: Augment
    read: PairReader
    tokenizer: TextTokenizer
    collate_text: Collate
    collate_images: Collate = stack_images

    def sample(self, record: Record, seed: int) -> Pair:
        pixels, caption = self.read(record, seed)
        return self.augment(pixels, seed), caption, seed

    def collate(self, samples: Sequence[Pair]) -> Batch:
        images, captions, seeds = zip(*samples, strict=True)
        return self.collate_images(images) | self.collate_text(tokenize(self.tokenizer, captions, seeds))

    def at_strength(self, strength: float) -> Self:
        return replace(self, augment=self.augment.at_strength(strength))

    def at_shape(self, shape: PatchShape) -> Self:
        return replace(self, augment=self.augment.at_shape(shape))


def describe_pair(config: CommonOptions, record: Record, seed: int) -> Json:
    pixels, caption = PairReader.from_options(config)(record, seed)
    height, width, _ = pixels.shape
    settings = shaped_like(width, height, config.aug_cfg) if training_seq_lens(config) else config.aug_cfg
    return {"caption": caption, **describe_crop(pixels.shape, settings, seed)}
