"""The length of a run and its learning rate schedule, from the options and the number of samples in the data."""

import math
from fractions import Fraction

from clipmill.errors import InputError
from clipmill.options.common import CommonOptions
from clipmill.schedules import Schedule


def epoch_samples(config: CommonOptions, samples: int, total_samples: int) -> int:
    """Under `--num-checkpoints` an epoch is a share of the run, as in DataComp."""
    if config.num_checkpoints:
        return -(-total_samples // config.num_checkpoints)
    return config.train_num_samples or samples


def total_steps(config: CommonOptions, batch_size: int, samples: int) -> int:
    by_epochs = _steps_in(config.epochs, config.train_num_samples or samples, batch_size)
    return config.max_steps or (config.total_samples // batch_size if config.total_samples else by_epochs)


def schedule_of(config: CommonOptions, batch_size: int, samples: int) -> Schedule:
    steps = total_steps(config, batch_size, samples)
    if not steps:
        raise InputError(f"The run is shorter than one batch of {batch_size:,}. Lengthen it, or lower the batch size.")
    if config.skip_scheduler:
        return Schedule("const", config.lr, 0, steps)
    cooldown = _steps_in(config.epochs_cooldown or 0, epoch_samples(config, samples, steps * batch_size), batch_size)
    cooldown = cooldown or config.cooldown_steps or 0
    warmup = config.warmup if config.warmup_ratio is None else math.ceil(config.warmup_ratio * steps)
    return Schedule(
        config.lr_scheduler, config.lr, warmup, steps, cooldown, config.lr_cooldown_end, config.lr_cooldown_power
    )


def _steps_in(epochs: float, epoch: int, batch_size: int) -> int:
    return math.floor(Fraction(str(epochs)) * epoch / batch_size)  # as typed: 0.29 is not 0.28999...
