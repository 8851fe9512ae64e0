"""Opening the training data that the options name."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from clipmill.contracts import Json, Sampler
from clipmill.data.lane_sampler import LaneSampler
from clipmill.data.samplers import Numbers, ShuffleSampler, WeightedSampler
from clipmill.errors import InputError, Problem
from clipmill.options.base import resolved
from clipmill.options.common import CommonOptions
from clipmill.options.data import ReadOptions
from clipmill.options.derived import upsampling_factors
from clipmill.seeds import derive_seed
from clipmill.shards.pool import Pool
from clipmill.sources.autodetect import PartOpener
from clipmill.sources.caption_join import JoinedSource
from clipmill.sources.held_out import Selection
from clipmill.sources.lanes import LaneSource
from clipmill.sources.mixture import open_parts
from clipmill.sources.records import Chain, Source, Team
from clipmill.sources.stream import Stream
from clipmill.terminal import log

_LONGEST_RUN = 32
_FEWEST_RUNS_IN_A_BATCH = 128


@dataclass(frozen=True)
class TrainingData:
    source: Source
    sizes: list[int]  # of each `::` part
    factors: list[float] | None  # None where all parts count alike
    shard_count: int
    left_out: list[Problem]
    remote_pools: Sequence[Pool] = ()  # which are read by position over a network
    streams: Sequence[Stream | LaneSource] = ()  # the parts whose shards are read whole
    in_lanes: Mapping[int, LaneSource] = field(default_factory=dict)  # by the number of the part
    joined: Mapping[str, str] = field(default_factory=dict)  # by flag, the identity of what else goes into the batches

    @property
    def is_remote(self) -> bool:
        return bool(self.remote_pools)

    @property
    def is_exact(self) -> bool:
        """Whether the step decides the samples."""
        return not any(isinstance(stream, Stream) for stream in self.streams)

    @property
    def lane_sources(self) -> list[LaneSource | None]:
        return [self.in_lanes.get(number) for number in range(len(self.sizes))]

    @property
    def shard_counts(self) -> list[Numbers | None]:
        return [np.diff(source.first_numbers) if source else None for source in self.lane_sources]

    @cached_property
    def source_ids(self) -> list[str]:
        """The fingerprint that each source would have alone and without a caption table. Repeats are numbered."""
        source = _without_caption_tables(self.source)
        whole = source.whole if isinstance(source, Selection) else source
        if len(self.sizes) == 1 or not isinstance(whole, Chain):
            ids = [source.fingerprint] * len(self.sizes)
        elif isinstance(source, Selection):
            firsts = np.cumsum([0, *map(len, whole.parts)])
            parts = zip(whole.parts, np.split(source.numbers, np.cumsum(self.sizes)), firsts, strict=False)
            ids = [Selection(Chain([part]), numbers - first).fingerprint for part, numbers, first in parts]
        else:
            ids = [Chain([part]).fingerprint for part in whole.parts]
        return [f"{name}+{again}" if (again := ids[:n].count(name)) else name for n, name in enumerate(ids)]

    def describe_order(self, config: CommonOptions) -> str:
        if not self.is_exact:
            return "in sequence"
        in_lanes = f"in {config.lanes} lanes, shuffled in blocks of {config.shuffle_block or 0:,}"
        shuffled = "in random order" + ("" if config.read_run == 1 else f", {config.read_run} neighbours at a time")
        orders = (in_lanes if source else shuffled for source in self.lane_sources)
        return " and ".join(dict.fromkeys(orders))

    def start_at(self, seed: int, step: int) -> None:
        """Legacy streams cannot go on where they were, but they need not repeat their beginning."""
        for number, stream in enumerate(self.streams):
            if isinstance(stream, Stream):
                stream.seed = derive_seed(seed, "stream", number, step)

    def usual_read_run(self, batch_size: int) -> int:
        """A bucket charges for each request, but a batch must still mix many places."""
        return max(1, min(_LONGEST_RUN, batch_size // _FEWEST_RUNS_IN_A_BATCH)) if self.is_remote else 1

    @property
    def shares(self) -> list[float]:
        weights = [size * factor for size, factor in zip(self.sizes, self.factors or itertools.repeat(1), strict=False)]
        return [weight / sum(weights) for weight in weights]

    def sampler(self, config: CommonOptions) -> Sampler:
        if self.in_lanes:
            return LaneSampler(
                self.sizes,
                self.shard_counts,
                self.factors,
                batch_size=resolved(config.global_batch_size),
                lanes=resolved(config.lanes),
                block=resolved(config.shuffle_block),
                read_run=resolved(config.read_run),
                seed=config.seed,
            )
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
            **({"joined": dict(self.joined)} if self.joined else {}),
            "sources": dict(zip(self.source_ids, self.sizes, strict=True)),
        }


def _without_caption_tables(source: Source) -> Source:
    if isinstance(source, Selection):
        return Selection(_without_caption_tables(source.whole), source.numbers)
    if isinstance(source, Chain):
        return Chain(list(map(_without_caption_tables, source.parts)))
    if isinstance(source, LaneSource):
        return replace(source, join=None)
    return source.whole if isinstance(source, JoinedSource) else source


def open_training_data(config: ReadOptions, team: Team, open_part: PartOpener | None = None) -> TrainingData:
    """By default, each part is of pictures with captions."""
    parts = open_parts(config, team, open_part)
    sizes = [len(source) for source in parts.sources]
    if 0 in sizes:
        name = (config.train_data or "").split("::")[sizes.index(0)]
        cure = "give each source its own subset, as in `--subset FILE::` for only the first of two"
        raise InputError(f"{name} has no sample of --subset. Remove it from --train-data, or {cure}.")
    for coverage in parts.coverages:
        coverage.require_captions(config.max_damaged_fraction)
    factors = upsampling_factors(config)
    factors = factors if factors and len(set(factors)) > 1 else None
    in_lanes = {number: source for number, source in enumerate(parts.sources) if isinstance(source, LaneSource)}
    if config.read_run and not config.lanes and len(in_lanes) == len(sizes):
        log.info("note: --read-run has no effect in the lane order. Pass --data-order indexed to use random access.")
    return TrainingData(
        Chain(parts.sources),
        sizes,
        factors,
        parts.shard_count,
        parts.left_out,
        parts.remote_pools,
        parts.streams,
        in_lanes,
    )
