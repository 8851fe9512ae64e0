"""Augmentation whose strength grows with the step."""

import math
from dataclasses import dataclass

from clipmill.options.data import Augmentation
from clipmill.schedules import BatchSizes

_AMOUNTS = ("color_jitter_prob", "gray_scale_prob", "re_prob")


@dataclass(frozen=True)
class Ramp:
    """From 0 up to `first_sample` of the run, in a line to 1 at `last_sample`."""

    first_sample: float
    last_sample: float
    batch_size: int | BatchSizes

    def __call__(self, step: int) -> float:
        """The strength in a zero-based step, by the samples that have been seen at its end."""
        seen = BatchSizes.of(self.batch_size).samples_in(step + 1)
        if seen <= self.first_sample:
            return 0.0
        return 1.0 if seen >= self.last_sample else (seen - self.first_sample) / (self.last_sample - self.first_sample)

    def describe(self) -> str:
        steps_within = BatchSizes.of(self.batch_size).steps_within
        first, last = steps_within(math.floor(self.first_sample)), steps_within(math.ceil(self.last_sample) - 1) + 1
        return f"off in the first {first:,} step(s), and at full strength from step {max(first + 1, last):,}"


def weakened(settings: Augmentation, strength: float) -> Augmentation:
    """At strength 0 the crop is the central square, and the colours stay."""
    if strength == 1:
        return settings
    jitter = settings.color_jitter
    weaker = tuple(strength * each for each in jitter) if isinstance(jitter, tuple) else jitter and strength * jitter
    return settings.model_copy(
        update={
            "scale": tuple(1 - strength * (1 - share) for share in settings.scale),
            "ratio": tuple(ratio**strength for ratio in settings.ratio),
            "color_jitter": weaker,
            **{name: strength * amount for name in _AMOUNTS if (amount := getattr(settings, name))},
        }
    )
