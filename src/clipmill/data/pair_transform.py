"""Image-caption pairs: from records to tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor
from torch.utils.data import default_collate

from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Batch
from clipmill.data.augment import Augment
from clipmill.data.tokenization import tokenize
from clipmill.images.crop import describe_crop
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Record


@dataclass(frozen=True)
class PairTransform:
    augment: Augment
    read: PairReader
    tokenizer: Any
    arrange_text: Callable[[Tensor], Batch]  # padded tokens to what the text tower takes

    def sample(self, record: Record, seed: int) -> tuple[Tensor, str, int]:
        pixels, caption = self.read(record, seed)
        return self.augment(pixels, seed), caption, seed

    def collate(self, samples: Sequence[tuple[Tensor, str, int]]) -> Batch:
        images, captions, seeds = zip(*samples, strict=True)
        return {"images": default_collate(list(images)), **self.arrange_text(tokenize(self.tokenizer, captions, seeds))}

    def at_strength(self, strength: float) -> Self:
        return replace(self, augment=self.augment.at_strength(strength))


def describe_pair(config: TrainConfig, record: Record, seed: int) -> dict[str, Any]:
    pixels, caption = PairReader.from_options(config)(record, seed)
    return {"caption": caption, **describe_crop(pixels.shape, config.aug_cfg, seed)}
