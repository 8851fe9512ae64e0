"""`--views K`: each sample has K fixed augmentations, so that a frozen model's output for them can be stored.

Stores of embeddings depend on these exact values, so they never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from clipmill.contracts import Augmenting, Batch, Transform
from clipmill.seeds import derive_seed
from clipmill.sources.records import Record
from clipmill.sources.uids import uid_of

# The high bits of a view's seed tell the view's number. Generators that take only 32 bits see the random ones.
_RANDOM_BITS = 47
_TAGS = 1 << 16


def view_of(seed: int, views: int) -> int:
    """Which view a visit with this sample seed uses. Given a view's own seed, it gives that view."""
    tag, random_part = divmod(seed, 1 << _RANDOM_BITS)
    return (tag + derive_seed(random_part, "view")) % _TAGS % views


def view_seed(record: Record, view: int) -> int:
    """The seed of a view's crop and caption. It is the same for any run seed, order, subset and image size."""
    random_part = derive_seed(uid_of(record), "view", view) % (1 << _RANDOM_BITS)
    tag = (view - derive_seed(random_part, "view")) % _TAGS
    return tag << _RANDOM_BITS | random_part


def seed_of_visit(record: Record, seed: int, views: int | None) -> int:
    """What a transform gets in place of the sampler's seed."""
    return view_seed(record, view_of(seed, views)) if views else seed


@dataclass(frozen=True)
class FixedViews:
    """Gives another transform the seed of one of the record's views. That can tell which by `view_of`."""

    inner: Transform
    views: int

    def sample(self, record: Record, seed: int) -> object:
        return self.inner.sample(record, seed_of_visit(record, seed, self.views))

    def collate(self, samples: Sequence[object]) -> Batch:
        return self.inner.collate(samples)

    def at_strength(self, strength: float) -> Self:
        assert isinstance(self.inner, Augmenting)
        return replace(self, inner=self.inner.at_strength(strength))
