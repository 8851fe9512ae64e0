"""Checking data by reading it as training does."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from clipmill.errors import ClipmillError, DamagedSampleError, Problem, listing
from clipmill.images.decode import has_16_bits
from clipmill.images.encode import common_extension
from clipmill.options.data import ReadOptions
from clipmill.options.groups import group_key_of
from clipmill.options.optimization import DEFAULT_BATCH_SIZE
from clipmill.options.per_source import options_by_source
from clipmill.parallel import map_in_order
from clipmill.seeds import derive_seed
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.manifest import checksum_of, read_manifest
from clipmill.shards.patterns import find_shards
from clipmill.shards.pool import Pool
from clipmill.shards.validation import numbering_gaps, shard_problems, summarize_shards
from clipmill.sources.autodetect import holds_shards, list_with_optional_captions, open_file_list, picture_members
from clipmill.sources.caption_join import join_caption_tables
from clipmill.sources.captions import Captions
from clipmill.sources.false_negatives import FalseNegatives
from clipmill.sources.mixture import with_own_options
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Alone, Chain, Source, shuffled_numbers
from clipmill.sources.sample_keys import SampleKey
from clipmill.sources.spot_check import spot_check
from clipmill.sources.tars import TarSource
from clipmill.storage.urls import place_of
from clipmill.terminal import track

MAX_LISTED_PROBLEMS = 1000
_SAMPLES_PER_TASK = 32
_BRIGHTEST_OF_14_BITS = 64  # once 16 bits have become 8
_PERCENTILES = {"min": 0, "median": 0.5, "p90": 0.9, "max": 1}


class DecodedSample(NamedTuple):
    key: str
    caption: str
    width: int
    height: int
    format: str
    bytes: int
    is_dim: bool  # it has 16 bits, and uses few of them


class Inspection:
    def __init__(self, config: ReadOptions, workers: int, batch_size: int = DEFAULT_BATCH_SIZE) -> None:
        self.batch_size = batch_size  # for the estimate of false negatives
        self.config = config
        self.workers = workers
        self.shards: dict[str, int] = {}  # with their sizes
        self.problems: list[Problem] = []  # the first ones of each kind
        self.problem_counts: Counter[str] = Counter()
        self.formats: Counter[str] = Counter()
        self._dim_count, self._dim_example = 0, ""
        self._histograms: dict[str, Counter[int]] = defaultdict(Counter)
        own_options = options_by_source(config)
        parts = list(map(self._open, (config.train_data or "").split("::"), own_options))
        sources = with_own_options(parts, own_options, config, Alone())
        sources, self.coverages = join_caption_tables(sources, own_options, config, Alone())
        self.source = Chain(sources)
        if not len(self.source):
            self._note(Problem("no samples", str(self.config.train_data), "there is nothing to train on"))

    def numbers(self, count: int | None) -> Iterator[list[int]]:
        """All samples in order, or `count` of them at random; a few at a time."""
        total, seed = len(self.source), derive_seed(self.config.seed, "inspect")
        for first in range(total)[:count:_SAMPLES_PER_TASK]:
            places = range(first, min(first + _SAMPLES_PER_TASK, total, count or total))
            yield list(places) if count is None else shuffled_numbers(places, total, seed)

    def samples(self, count: int | None = None) -> Iterator[DecodedSample]:
        """Decode the samples, and yield the usable ones."""
        outcomes = itertools.chain.from_iterable(map_in_order(self._decode, self.numbers(count), self.workers))
        for outcome in track(outcomes, "reading samples", min(count or len(self.source), len(self.source))):
            if isinstance(outcome, Problem):
                self._note(outcome)
                continue
            self.formats[outcome.format] += 1
            if outcome.is_dim:
                self._dim_count, self._dim_example = self._dim_count + 1, self._dim_example or outcome.key
            self._histograms["width"][outcome.width] += 1
            self._histograms["height"][outcome.height] += 1
            self._histograms["image_kilobytes"][round(outcome.bytes / 1000)] += 1
            self._histograms["caption_characters"][len(outcome.caption)] += 1
            self._histograms["caption_words"][len(outcome.caption.split())] += 1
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
        found = zip(expected, map_in_order(checksum_of, expected, self.workers), strict=True)
        for shard, checksum in track(found, "verifying shards", len(expected)):
            if checksum != expected[shard]:
                self._note(Problem("checksum", shard, "its bytes differ from those in the manifest"))

    @cached_property
    def false_negatives(self) -> FalseNegatives:
        key = None
        if name := group_key_of(self.config):
            key = SampleKey.named(name, "group_key", self.config)
            key.require_in(spot_check(self.source), str(self.config.train_data))
        return FalseNegatives.among(spot_check(self.source), Captions.from_options(self.config), key)

    def report(self) -> dict[str, object]:
        return {
            "samples": len(self.source),
            "shards": len(self.shards),
            "shard_bytes": sum(self.shards.values()),
            "decoded": self.formats.total(),
            "formats": dict(self.formats.most_common()),
            **{name: _percentiles(counts) for name, counts in self._histograms.items()},
            "false_negatives": self.false_negatives.as_json(self.batch_size),
            "caption_tables": [coverage._asdict() for coverage in self.coverages],
            "notes": self.notes(),
            "problem_counts": dict(self.problem_counts),
            "problems": [problem._asdict() for problem in self.problems],
        }

    def notes(self) -> list[str]:
        """What is no fault of a file, but may not be what its owner wants."""
        if not self._dim_count:
            return []
        return [
            f"{self._dim_count:,} 16-bit image(s), such as {self._dim_example}, look almost black: their values "
            "fit in 14 bits or fewer, as a 12-bit sensor's do. Scale them to the whole range (12-bit values by 16), "
            "or save them in 8 bits."
        ]

    def describe(self) -> str:
        """The report as text."""
        size = f" in {len(self.shards):,} shard(s), {sum(self.shards.values()) / 1e6:,.1f} MB" if self.shards else ""
        formats = ", ".join(f"{count:,} {name}" for name, count in self.formats.most_common())
        lines = [f"{len(self.source):,} samples{size}", f"{self.formats.total():,} decoded: {formats or 'none'}", ""]
        if self.formats:
            lines.append(f"{'':<20}" + "".join(f"{name:>9}" for name in _PERCENTILES))
            for name in ("width", "height", "image_kilobytes", "caption_words", "caption_characters"):
                values = _percentiles(self._histograms[name]).values()
                lines.append(f"{name.replace('_', ' '):<20}" + "".join(f"{value:>9,}" for value in values))
            lines += ["", f"False negatives: {self.false_negatives.describe(self.batch_size)}", ""]
        lines += [coverage.describe() for coverage in self.coverages]
        lines += [f"note: {note}" for note in self.notes()]
        return "\n".join([*lines, self.describe_problems() or "No problems."])

    def describe_problems(self) -> str:
        parts = []
        for kind, count in self.problem_counts.items():
            examples = [problem for problem in self.problems if problem.kind == kind]
            parts.append(f"{kind}: {count:,}{listing(examples[:10])}")
        return "\n".join(parts)

    def _open(self, name: str, config: ReadOptions) -> Source:
        if not holds_shards(name):
            listing = (list_with_optional_captions if config.caption_table else open_file_list)(name, config)
            for problem in listing.problems:
                self._note(problem)
            return listing
        shards = find_shards(name)
        needed = picture_members(config) if config.caption_table else Captions.from_options(config).members
        summaries = summarize_shards(shards, config.index_cache, self.workers)
        by_shard = dict(zip(shards, summaries, strict=True))
        unusable = (needed.problem_with(shard, layout) for shard, s in by_shard.items() for layout in s.layouts)
        gaps = numbering_gaps(shards) if place_of(name).is_dir() else ()
        for problem in itertools.chain(shard_problems(by_shard), gaps, filter(None, unusable)):
            self._note(problem)
        self.shards |= {shard: summary.size for shard, summary in by_shard.items()}
        catalog = ShardCatalog.from_summaries(shards, summaries)
        return TarSource(Pool(catalog, needed.can_use, config.index_cache), needed.image)

    def _decode(self, numbers: list[int]) -> list[DecodedSample | Problem]:
        read = PairReader.from_options(self.config)
        outcomes: list[DecodedSample | Problem] = []
        try:
            records = self.source.read(numbers)
        except ClipmillError as error:  # training would stop here; find the samples at fault, and go on
            if len(numbers) == 1:
                return [Problem("unreadable", f"sample {numbers[0]:,}", str(error))]
            return [outcome for number in numbers for outcome in self._decode([number])]
        for number, record in zip(numbers, records, strict=True):
            try:
                pixels, caption = read(record, derive_seed(self.config.seed, number))
                kind = common_extension(record.image) or "other"
                height, width, _ = pixels.shape
                is_dim = bool(pixels.max() <= _BRIGHTEST_OF_14_BITS) and has_16_bits(record.image)
                outcomes.append(DecodedSample(record.key, caption, width, height, kind, len(record.image), is_dim))
            except DamagedSampleError as error:
                outcomes.append(Problem("undecodable", f"{record.key} in {record.origin}", str(error)))
        return outcomes

    def _note(self, problem: Problem) -> None:
        self.problem_counts[problem.kind] += 1
        if self.problem_counts[problem.kind] <= MAX_LISTED_PROBLEMS:
            self.problems.append(problem)


def _percentiles(counts: Counter[int]) -> dict[str, int]:
    values = sorted(counts)
    ends = np.cumsum([counts[value] for value in values])
    return {name: values[int(np.searchsorted(ends, share * ends[-1]))] for name, share in _PERCENTILES.items()}
