"""The length of a run and its learning rate schedule, from the options and the number of samples in the data."""

import math
from dataclasses import replace
from fractions import Fraction

from clipmill.config.naflex import naflex_schedule
from clipmill.errors import InputError
from clipmill.options.common import CommonOptions
from clipmill.schedules import Schedule


def epoch_samples(config: CommonOptions, samples: int, total_samples: int) -> int:
    """Under `--num-checkpoints` an epoch is a share of the run, as in DataComp."""
    if config.num_checkpoints:
        return -(-total_samples // config.num_checkpoints)
    return _samples_of_an_epoch(config, samples)


def samples_asked(config: CommonOptions, samples: int) -> int:
    """The length, unless `--max-steps` gives it."""
    return config.total_samples or _samples_in(config.epochs, _samples_of_an_epoch(config, samples))


def total_steps(config: CommonOptions, batch_size: int, samples: int) -> int:
    return config.max_steps or samples_asked(config, samples) // batch_size


def schedule_of(config: CommonOptions, batch_size: int, samples: int) -> Schedule:
    """For a run that does not change on the way."""
    steps = total_steps(config, batch_size, samples)
    return schedule_over(range(steps), config, batch_size, epoch_samples(config, samples, steps * batch_size))


def schedule_over(steps: range, config: CommonOptions, batch_size: int, epoch: int) -> Schedule:
    if not steps:
        raise InputError(f"The run is shorter than one batch of {batch_size:,}. Lengthen it, or lower the batch size.")
    constant = Schedule("const", config.lr, 0, steps.stop, first_step=steps.start, rewarmup=config.rewarmup)
    if config.skip_scheduler:
        return constant
    return replace(
        constant,
        name=config.lr_scheduler,
        warmup=config.warmup if config.warmup_ratio is None else math.ceil(config.warmup_ratio * len(steps)),
        cooldown_steps=_samples_in(config.epochs_cooldown or 0, epoch) // batch_size or config.cooldown_steps or 0,
        cooldown_end=config.lr_cooldown_end,
        cooldown_power=config.lr_cooldown_power,
    )


def _samples_of_an_epoch(config: CommonOptions, samples: int) -> int:
    if config.naflex_num_train_image_tokens and (naflex := naflex_schedule(config)):
        return naflex.samples_in_tokens(config.naflex_num_train_image_tokens)
    return config.train_num_samples or samples


def _samples_in(epochs: float, epoch: int) -> int:
    return math.floor(Fraction(str(epochs)) * epoch)  # as typed: 0.29 is not 0.28999...
