"""Opening the training data that the options name."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from clipmill.contracts import Json, Sampler
from clipmill.data.samplers import ShuffleSampler, WeightedSampler
from clipmill.errors import InputError, Problem
from clipmill.options.base import resolved
from clipmill.options.common import CommonOptions, ReadOptions
from clipmill.options.derived import upsampling_factors
from clipmill.seeds import derive_seed
from clipmill.sources.autodetect import PartOpener, open_parts
from clipmill.sources.records import Chain, Source, Team
from clipmill.sources.stream import Stream

_LONGEST_RUN = 32
_FEWEST_RUNS_IN_A_BATCH = 128


@dataclass(frozen=True)
class TrainingData:
    source: Source
    sizes: list[int]  # of each `::` part
    factors: list[float] | None  # None where all parts count alike
    shard_count: int
    left_out: list[Problem]
    is_remote: bool = False
    streams: Sequence[Stream] = ()

    def start_at(self, seed: int, step: int) -> None:
        """Streams cannot go on where they were, but they need not repeat their beginning."""
        for number, stream in enumerate(self.streams):
            stream.seed = derive_seed(seed, "stream", number, step)

    def usual_read_run(self, batch_size: int) -> int:
        """A bucket charges for each request, but a batch must still mix many places."""
        return max(1, min(_LONGEST_RUN, batch_size // _FEWEST_RUNS_IN_A_BATCH)) if self.is_remote else 1

    @property
    def shares(self) -> list[float]:
        weights = [size * factor for size, factor in zip(self.sizes, self.factors or itertools.repeat(1), strict=False)]
        return [weight / sum(weights) for weight in weights]

    def sampler(self, config: CommonOptions) -> Sampler:
        order = resolved(config.global_batch_size), resolved(config.read_run), config.seed
        if self.factors is None:
            return ShuffleSampler(len(self.source), *order)
        return WeightedSampler(self.sizes, self.factors, *order)

    def describe(self) -> Json:
        """What a checkpoint keeps, to tell whether this is the same data."""
        return {
            "fingerprint": self.source.fingerprint,
            "samples": len(self.source),
            "shards": self.shard_count,
            "weighting": self.factors and [list(pair) for pair in zip(self.sizes, self.factors, strict=True)],
        }


def open_training_data(config: ReadOptions, team: Team, open_part: PartOpener | None = None) -> TrainingData:
    """By default, each part is of pictures with captions."""
    parts = open_parts(config, team, open_part)
    sizes = [len(source) for source in parts.sources]
    if 0 in sizes:
        name = (config.train_data or "").split("::")[sizes.index(0)]
        raise InputError(f"{name} has no sample of --subset. Remove it from --train-data.")
    factors = upsampling_factors(config)
    factors = factors if factors and len(set(factors)) > 1 else None
    return TrainingData(
        Chain(parts.sources), sizes, factors, parts.shard_count, parts.left_out, parts.is_remote, parts.streams
    )
