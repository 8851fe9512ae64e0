"""Estimating how many pairs of a batch match, though a contrastive loss takes them for negatives."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from clipmill.errors import DamagedSampleError
from clipmill.sources.captions import Captions
from clipmill.sources.records import Record
from clipmill.sources.sample_keys import SampleKey, picture_id


@dataclass(frozen=True)
class FalseNegatives:
    """Among all the couples that some samples can form, those in different groups that have something in common."""

    samples: int
    same_caption: int
    same_picture: int  # and another caption
    is_grouped: bool

    @classmethod
    def among(cls, records: Iterable[Record], captions: Captions, key: SampleKey | None = None) -> Self:
        rows = []
        for number, record in enumerate(records):
            with suppress(DamagedSampleError):
                group = key.group_of(record) if key else number
                rows.append((group, hash(captions.choose(record, number)), picture_id(record)))

        def across_groups(part: slice) -> int:
            return _couples(row[part] for row in rows) - _couples((row[0], row[part]) for row in rows)

        caption, picture, both = map(across_groups, (slice(1, 2), slice(2, 3), slice(1, 3)))
        return cls(len(rows), caption, picture - both, key is not None)

    def in_a_batch(self, batch_size: int) -> float:
        """The expected number of such couples."""
        return (self.same_caption + self.same_picture) * math.comb(batch_size, 2) / max(1, math.comb(self.samples, 2))

    def share_of_batches(self, batch_size: int) -> float:
        """That hold at least one, taking the couples as independent."""
        return 1 - (1 - self.in_a_batch(2)) ** math.comb(batch_size, 2)

    def as_json(self, batch_size: int) -> dict[str, float]:
        return {
            "samples_read": self.samples,
            "batch_size": batch_size,
            "per_batch": self.in_a_batch(batch_size),
            "share_of_batches": self.share_of_batches(batch_size),
        }

    def describe(self, batch_size: int, *, is_sigmoid: bool | None = None) -> str:
        """`is_sigmoid` is None where no loss has been chosen."""
        if not self.same_caption + self.same_picture:
            return f"none among {self.samples:,} samples"
        expected, share = self.in_a_batch(batch_size), self.share_of_batches(batch_size)
        often = f"about {share:.0%}" if share >= 0.01 else "under 1%"
        count = f"{expected:,.0f}" if expected >= 10 else f"{expected:.2g}"
        what, key = ("caption", "caption") if self.same_caption >= self.same_picture else ("image", "image")
        if self.same_caption and self.same_picture:
            what = "caption or image"
        cure = f"--group-key {key}, or a column that names the group, makes them positives"
        if is_sigmoid is None:
            cure += " under --siglip; CLIP's loss already treats them alike"
        elif not is_sigmoid:  # their logits are the same, apart from the crop, so the target's spread does not matter
            cure = "CLIP's loss already treats them alike; --group-key helps if a column names wider groups"
        return (
            f"{often} of the batches of {batch_size:,} hold two samples with the same {what} ({count} such pairs "
            f"per batch, estimated from {self.samples:,} samples); "
            + ("--group-key puts them in different groups" if self.is_grouped else cure)
        )


def _couples(values: Iterable[Hashable]) -> int:
    return sum(math.comb(count, 2) for count in Counter(values).values())
