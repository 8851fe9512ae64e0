"""What depends on the step alone: learning rates, batch sizes, and when recurring things are due."""

import bisect
import hashlib
import itertools
import math
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

ScheduleName = Literal["cosine", "const", "const-cooldown", "linear", "inverse-sqrt"]
_BLOCK = 4096  # steps whose draws are made together


@dataclass(frozen=True)
class Schedule:
    name: ScheduleName
    peak: float
    warmup: int
    total_steps: int
    cooldown_steps: int = 0
    cooldown_end: float = 0.0
    cooldown_power: float = 1.0
    # A phase's own schedule covers only some of the run's steps.
    first_step: int = 0
    last_step: int | None = None
    # A new warmup scales the rate over so many steps, from the one at which the schedule changed.
    rewarmup: int = 0
    rewarmup_step: int | None = None

    @property
    def length(self) -> int:
        return (self.last_step or self.total_steps) - self.first_step

    def __call__(self, step: int) -> float:
        rate = self._rate(step - self.first_step)
        if self.rewarmup_step is not None and 0 <= step - self.rewarmup_step < self.rewarmup:
            return rate * (step - self.rewarmup_step + 1) / self.rewarmup
        return rate

    def _rate(self, step: int) -> float:
        if step < self.warmup:
            return self.peak * (step + 1) / self.warmup
        progress = (step - self.warmup) / max(1, self.length - self.warmup)
        steps_left = self.length - step
        match self.name:
            case "cosine":
                return self.peak * 0.5 * (1 + math.cos(math.pi * progress))
            case "linear":
                return self.peak * (1 - progress)
            case "inverse-sqrt":
                return self.peak * math.sqrt(max(1, self.warmup) / (step + 1))
            case "const-cooldown" if steps_left < self.cooldown_steps:
                remaining = (steps_left / self.cooldown_steps) ** self.cooldown_power
                return self.cooldown_end + (self.peak - self.cooldown_end) * remaining
            case _:
                return self.peak


@dataclass(frozen=True)
class BatchSizes:
    """The global batch size of each zero-based step: one of `sizes`, drawn by `weights` from the seed and the step."""

    sizes: tuple[int, ...]
    weights: tuple[float, ...] = (1.0,)
    seed: int = 0

    @staticmethod
    def of(size: "int | BatchSizes") -> "BatchSizes":
        return BatchSizes((size,)) if isinstance(size, int) else size

    @property
    def vary(self) -> bool:
        return len(set(self.sizes)) > 1

    @property
    def mean(self) -> float:
        return sum(size * weight for size, weight in zip(self.sizes, self.weights, strict=True)) / sum(self.weights)

    def choice(self, step: int) -> int:
        """Which of the sizes the step has."""
        return draw(self.weights, self.seed, "size", step) if len(self.sizes) > 1 else 0

    def __call__(self, step: int) -> int:
        return self.sizes[self.choice(step)]

    def samples_in(self, steps: int) -> int:
        """The sum of the sizes of the first steps."""
        if not self.vary:
            return steps * self.sizes[0]
        block, rest = divmod(steps, _BLOCK)
        starts = _block_starts(self)
        for known in range(len(starts) - 1, block):
            starts[known + 1] = starts[known] + _sums_in_block(self, known)[-1]
        return starts[block] + _sums_in_block(self, block)[rest]

    def steps_within(self, samples: int) -> int:
        """The most steps that have no more than so many samples."""
        if not self.vary or samples < 0:
            return samples // self.sizes[0]
        first = 0
        while self.samples_in(first + _BLOCK) <= samples:
            first += _BLOCK
        return first + bisect.bisect_right(range(first, first + _BLOCK), samples, key=self.samples_in) - 1


def draw(weights: tuple[float, ...], seed: int, purpose: str, step: int) -> int:
    """An index into `weights`. Stored runs depend on these exact values, so they never change."""
    return _draws_in_block(weights, seed, purpose, step // _BLOCK)[step % _BLOCK]


@lru_cache(maxsize=8)
def _draws_in_block(weights: tuple[float, ...], seed: int, purpose: str, block: int) -> list[int]:
    words = struct.unpack(f"<{_BLOCK}I", hashlib.shake_128(f"{seed}/{purpose}/{block}".encode()).digest(4 * _BLOCK))
    totals = list(itertools.accumulate(weights))
    bounds = [total / totals[-1] * 2**32 for total in totals]
    return [bisect.bisect_right(bounds, word) for word in words]


@lru_cache(maxsize=8)
def _sums_in_block(sizes: BatchSizes, block: int) -> list[int]:
    choices = _draws_in_block(sizes.weights, sizes.seed, "size", block)
    return list(itertools.accumulate((sizes.sizes[choice] for choice in choices), initial=0))


@lru_cache(maxsize=64)
def _block_starts(_sizes: BatchSizes) -> dict[int, int]:
    """The samples before each block of steps. `samples_in` fills this in as far as it is asked, in any thread."""
    return {0: 0}


@dataclass(frozen=True)
class Cadence:
    """Something that recurs every so many samples, whether its user counted in steps or in epochs."""

    samples: int  # 0 for never
    batch_size: int | BatchSizes
    offset: int = 0  # the samples to add to those of the steps so far, after batches of other sizes

    def is_due(self, step: int) -> bool:
        """Whether this is the last step that ends within a period."""
        sizes = BatchSizes.of(self.batch_size)
        return self.samples > 0 and -(sizes.samples_in(step) + self.offset) % self.samples < sizes(step)
