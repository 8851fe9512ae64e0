"""Image-caption pairs: from records to tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from clipmill.contracts import Batch, Json
from clipmill.data.augment import Augment
from clipmill.data.tokenization import tokenize
from clipmill.images.crop import describe_crop
from clipmill.options.common import ReadOptions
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


def describe_pair(config: ReadOptions, record: Record, seed: int) -> Json:
    pixels, caption = PairReader.from_options(config)(record, seed)
    return {"caption": caption, **describe_crop(pixels.shape, config.aug_cfg, seed)}
