"""Checking data by reading it as training does."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from clipmill.errors import ClipmillError, DamagedSampleError, Problem
from clipmill.images.encode import common_extension
from clipmill.options.common import ReadOptions
from clipmill.parallel import map_in_order
from clipmill.seeds import derive_seed, permute
from clipmill.shards.census import Census
from clipmill.shards.manifest import checksum_of, read_manifest
from clipmill.shards.patterns import find_shards
from clipmill.shards.pool import Pool
from clipmill.shards.survey import numbering_gaps, shard_problems, summarize_shards
from clipmill.sources.autodetect import holds_shards, open_file_list
from clipmill.sources.captions import Captions
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Alone, Chain, Source
from clipmill.sources.selection import select_subset
from clipmill.sources.tars import TarSource
from clipmill.storage.urls import place_of
from clipmill.terminal import progress

MAX_LISTED_PROBLEMS = 1000
_SAMPLES_A_TASK = 32


class Seen(NamedTuple):
    key: str
    caption: str
    width: int
    height: int
    format: str
    bytes: int


@dataclass
class Inspection:
    config: ReadOptions
    workers: int
    source: Source = field(init=False)
    shards: dict[str, int] = field(default_factory=dict)  # with their sizes
    problems: list[Problem] = field(default_factory=list)  # the first ones of each kind
    problem_counts: Counter[str] = field(default_factory=Counter)
    _histograms: dict[str, Counter[Any]] = field(default_factory=lambda: defaultdict(Counter))

    def __post_init__(self) -> None:
        parts = [self._open(name) for name in (self.config.train_data or "").split("::")]
        if self.config.subset:
            parts = [*select_subset(parts, self.config.subset, self.config.index_cache, Alone())]
        self.source = Chain(parts)
        if not len(self.source):
            self._note(Problem("no samples", str(self.config.train_data), "there is nothing to train on"))

    def numbers(self, count: int | None) -> Iterator[list[int]]:
        """All samples in order, or `count` of them at random; a few at a time."""
        total = len(self.source)
        for first in range(0, total if count is None else min(count, total), _SAMPLES_A_TASK):
            places = np.arange(first, min(first + _SAMPLES_A_TASK, total, count or total), dtype=np.uint64)
            if count is not None:
                places = permute(places, total, np.full_like(places, derive_seed(self.config.seed, "inspect")))
            yield places.tolist()

    def samples(self, count: int | None = None) -> Iterator[Seen]:
        """Decode the samples, and give out the sound ones."""
        with progress("reading samples", min(count or len(self.source), len(self.source))) as advance:
            for outcome in itertools.chain.from_iterable(map_in_order(self._look, self.numbers(count), self.workers)):
                advance(1)
                if isinstance(outcome, Problem):
                    self._note(outcome)
                    continue
                measures = {
                    "width": outcome.width,
                    "height": outcome.height,
                    "image_kilobytes": round(outcome.bytes / 1000),
                }
                measures |= {"caption_characters": len(outcome.caption), "caption_words": len(outcome.caption.split())}
                for name, value in {**measures, "formats": outcome.format}.items():
                    self._histograms[name][value] += 1
                yield outcome

    def verify_checksums(self) -> None:
        present = {shard for shard, size in self.shards.items() if size}
        expected = {
            path: checksum.hex()
            for folder in sorted({os.path.dirname(shard) for shard in present})
            if (manifest := read_manifest(place_of(folder)))
            for path, checksum in zip(manifest.paths, manifest.rows["xxh3_128"].tolist(), strict=True)
            if path in present
        }
        with progress("verifying shards", len(expected)) as advance:
            for shard, checksum in zip(expected, map_in_order(checksum_of, expected, self.workers), strict=True):
                if checksum != expected[shard]:
                    self._note(Problem("checksum", shard, "its bytes differ from those in the manifest"))
                advance(1)

    def report(self) -> dict[str, Any]:
        formats = self._histograms.get("formats", Counter())
        return {
            "samples": len(self.source),
            "shards": len(self.shards),
            "shard_bytes": sum(self.shards.values()),
            "decoded": formats.total(),
            "formats": dict(formats.most_common()),
            **{name: _spread(counts) for name, counts in self._histograms.items() if name != "formats"},
            "problem_counts": dict(self.problem_counts),
            "problems": [problem._asdict() for problem in self.problems],
        }

    def _open(self, name: str) -> Source:
        config = self.config
        if not holds_shards(name):
            listing = open_file_list(name, config)
            for problem in listing.problems:
                self._note(problem)
            return listing
        shards, needed = find_shards(name), Captions.from_options(config).members
        summaries = summarize_shards(shards, config.index_cache, self.workers)
        by_shard = dict(zip(shards, summaries, strict=True))
        unusable = (needed.problem_with(shard, layout) for shard, s in by_shard.items() for layout in s.layouts)
        gaps = numbering_gaps(shards) if place_of(name).is_dir() else ()
        for problem in itertools.chain(shard_problems(by_shard), gaps, filter(None, unusable)):
            self._note(problem)
        self.shards |= {shard: summary.size for shard, summary in by_shard.items()}
        return TarSource(Pool(Census.of(shards, summaries), needed.can_use, config.index_cache), needed.image)

    def _look(self, numbers: list[int]) -> list[Seen | Problem]:
        read = PairReader.from_options(self.config)
        outcomes: list[Seen | Problem] = []
        try:
            records = self.source.read(numbers)
        except ClipmillError as error:  # training would stop here; find the samples at fault, and go on
            if len(numbers) == 1:
                return [Problem("unreadable", f"sample {numbers[0]:,}", str(error))]
            return [outcome for number in numbers for outcome in self._look([number])]
        for number, record in zip(numbers, records, strict=True):
            try:
                pixels, caption = read(record, derive_seed(self.config.seed, number))
                kind = common_extension(record.image) or "other"
                outcomes.append(Seen(record.key, caption, pixels.shape[1], pixels.shape[0], kind, len(record.image)))
            except DamagedSampleError as error:
                outcomes.append(Problem("undecodable", f"{record.key} in {record.origin}", str(error)))
        return outcomes

    def _note(self, problem: Problem) -> None:
        self.problem_counts[problem.kind] += 1
        if self.problem_counts[problem.kind] <= MAX_LISTED_PROBLEMS:
            self.problems.append(problem)


def _spread(counts: Counter[int]) -> dict[str, int]:
    values = sorted(counts)
    ends = np.cumsum([counts[value] for value in values])
    shares = {"min": 0, "median": 0.5, "p90": 0.9, "max": 1}
    return {name: values[int(np.searchsorted(ends, share * ends[-1]))] for name, share in shares.items()}
