"""`--group-key`: giving each pair its group, and saying when the data could use one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from clipmill.config.naflex import PatchShape
from clipmill.contracts import Augmenting, Batch, Patching, Transform
from clipmill.options.base import resolved
from clipmill.recipes.contrastive.options import ContrastiveOptions
from clipmill.recipes.recipe import Method
from clipmill.sources.captions import Captions
from clipmill.sources.false_negatives import FalseNegatives
from clipmill.sources.records import Record
from clipmill.sources.sample_keys import SampleKey


@dataclass(frozen=True)
class WithGroups:
    """Adds `groups` to another transform's batches."""

    inner: Transform
    key: SampleKey

    def sample(self, record: Record, seed: int) -> tuple[object, int]:
        return self.inner.sample(record, seed), self.key.group_of(record)

    def collate(self, samples: Sequence[tuple[object, int]]) -> Batch:
        pairs, groups = zip(*samples, strict=True)
        return self.inner.collate(pairs) | {"groups": torch.tensor(groups)}

    def at_strength(self, strength: float) -> Self:
        assert isinstance(self.inner, Augmenting)
        return replace(self, inner=self.inner.at_strength(strength))

    def at_shape(self, shape: PatchShape) -> Self:
        assert isinstance(self.inner, Patching)
        return replace(self, inner=self.inner.at_shape(shape))


def with_groups(method: Method, config: ContrastiveOptions) -> Method:
    key = _key_of(config)
    return replace(method, transform=WithGroups(method.transform, key)) if key else method


def survey_pairs(config: ContrastiveOptions, read_some: Callable[[], Iterator[Record]]) -> dict[str, str]:
    key, lines = _key_of(config), {}
    if key:
        key.require_in(read_some(), str(config.train_data))
        lines["groups"] = f"pairs with the same {key.name} are positives"
    found = FalseNegatives.among(read_some(), Captions.from_options(config), key)
    return lines | {
        "false negatives": found.describe(resolved(config.global_batch_size), is_sigmoid=bool(config.siglip))
    }


def _key_of(config: ContrastiveOptions) -> SampleKey | None:
    return SampleKey.named(config.group_key, "group_key", config) if config.group_key else None
