"""What depends on the step alone: learning rates, and when recurring things are due."""

import math
from dataclasses import dataclass
from typing import Literal

ScheduleName = Literal["cosine", "const", "const-cooldown", "linear", "inverse-sqrt"]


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
class Cadence:
    """Something that recurs every so many samples, whether its user counted in steps or in epochs."""

    samples: int  # 0 for never
    batch_size: int
    offset: int = 0  # the samples to add to `step * batch_size`, after batches of other sizes

    def is_due(self, step: int) -> bool:
        """Whether this is the last step that ends within a period."""
        return self.samples > 0 and -(step * self.batch_size + self.offset) % self.samples < self.batch_size
