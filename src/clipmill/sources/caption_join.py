"""`--caption-table`: sources whose records also have the captions that a table lists for their uids."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from clipmill.errors import InputError
from clipmill.options.base import changed_among, flag_of, require_together
from clipmill.options.data import CAPTION_OPTIONS, ReadOptions
from clipmill.seeds import derive_seed
from clipmill.shards.patterns import PIPE
from clipmill.sources.caption_table import CaptionJoin, CaptionTable
from clipmill.sources.captions import NEW_CAPTIONS, Captions
from clipmill.sources.lanes import LaneSource
from clipmill.sources.records import Record, Source, Team, UnusableRecord, shuffled_numbers
from clipmill.sources.shard_set import is_dry_run
from clipmill.sources.spot_check import ON_DISK, spot_check
from clipmill.sources.stream import Stream
from clipmill.sources.uids import WHEN_STABLE_UIDS_CHANGE
from clipmill.storage.urls import is_url
from clipmill.terminal import log

SHARDS_TO_TRY = 32
_ENOUGH_DOWNLOADS = 2  # of whole shards, once the table is known to cover something


@dataclass(frozen=True)
class JoinedSource:
    whole: Source
    join: CaptionJoin

    def __len__(self) -> int:
        return len(self.whole)

    @property
    def fingerprint(self) -> str:
        return f"{derive_seed(self.whole.fingerprint, self.join.fingerprint):016x}"

    def read(self, numbers: Sequence[int]) -> list[Record]:
        return list(map(self.join, self.whole.read(numbers)))


class Coverage(NamedTuple):
    """Counts among some samples of one source."""

    table: str
    source: str
    tried: int
    covered: int
    with_own_caption: int
    without_any: int

    def describe(self) -> str:
        rest = f", and {self.without_any / self.tried:.1%} have no caption at all" if self.without_any else ""
        return (
            f"{self.table} has captions for {self.covered / self.tried:.1%} of {self.source}, estimated from "
            f"{self.tried:,} samples; {self.with_own_caption / self.tried:.1%} have a caption of their own{rest}."
        )

    def require_captions(self, max_fraction: float) -> None:
        """A sample without any caption is found only when it is read, and then counts as damaged."""
        if self.without_any > max_fraction * self.tried:
            raise InputError(
                f"{self.describe()}\nCaption the rest, choose the captioned samples with --subset, or raise "
                "--max-damaged-fraction to train on others in their place."
            )


def join_caption_tables(
    sources: Sequence[Source], own_options: Sequence[ReadOptions], options: ReadOptions, team: Team
) -> tuple[list[Source], list[Coverage]]:
    if not options.caption_table:
        require_together(options, {"caption_table_key": "caption_table"})
        if changed_among(options, ["caption_table_prob"]):
            raise InputError("--caption-table-prob has no effect without --caption-table. Add that, or remove it.")
    names, joined, coverages = (options.train_data or "").split("::"), list(sources), []
    for name in filter(None, dict.fromkeys(own.caption_table for own in own_options)):
        table = CaptionTable.open(name, options.caption_table_key, options.index_cache, team)
        numbers = [number for number, own in enumerate(own_options) if own.caption_table == name]
        for number in numbers:
            joined[number] = _joined(joined[number], CaptionJoin(table, options.caption_table_prob))
        if is_dry_run() and any(is_url(names[number]) or names[number].startswith(PIPE) for number in numbers):
            log.info(f"note: a dry run does not check which samples {name} covers, since that reads remote data.")
            continue
        found = [team.on_main(partial(_coverage, name, names[n], joined[n], own_options[n])) for n in numbers]
        found = [each for each in found if each.tried]
        if found and not any(each.covered for each in found):
            raise covers_nothing(name, sum(each.tried for each in found))
        coverages += found
    return joined, coverages


def covers_nothing(table: str, tried: int) -> InputError:
    return InputError(
        f"{table} has a caption for none of the {tried:,} samples that were tried. It needs the uids that "
        f"`clipmill inspect DATA --uids` shows. {WHEN_STABLE_UIDS_CHANGE}"
    )


def _joined(source: Source, join: CaptionJoin) -> Source:
    if isinstance(source, Stream):
        raise InputError("Shards in the legacy order cannot have a --caption-table. Start a new run.")
    return replace(source, join=join) if isinstance(source, LaneSource) else JoinedSource(source, join)


def _coverage(table: str, name: str, source: Source, options: ReadOptions) -> Coverage:
    captions = Captions.from_options(options)
    records: Iterable[Record] = _from_some_shards(source) if isinstance(source, LaneSource) else spot_check(source)
    only_own, only_new = (replace(captions, new_probability=probability) for probability in (0, 1))
    found, differs = [], []
    for record in records:
        found.append((NEW_CAPTIONS in record.members, captions.are_in(record)))
        if all(found[-1]):
            differs.append(not set(only_new.all_of(record)) <= set(only_own.all_of(record)))
    if differs and not any(differs):
        log.warning(
            f"For all {len(differs):,} samples of {name} that were compared, {table} only repeats their own captions. "
            "If the new ones are in another column, name it with --caption-table-key."
        )
    with_own = sum(has_own for _, has_own in found)
    # In a mixture, such a flag may be meant for another source.
    given = [] if "::" in (options.train_data or "") else changed_among(options, CAPTION_OPTIONS)
    if given and found and not with_own:
        raise InputError(f"None of {len(found):,} samples of {name} has a caption under {flag_of(given[0])}.")
    return Coverage(
        table, name, len(found), sum(has_new for has_new, _ in found), with_own, found.count((False, False))
    )


def _from_some_shards(source: LaneSource) -> Iterator[Record]:
    """Random records would each cost a whole shard."""
    shards = [range(*ends) for ends in itertools.pairwise(source.first_numbers.tolist()) if ends[0] < ends[1]]
    order, is_covered = shuffled_numbers(range(min(len(shards), SHARDS_TO_TRY)), len(shards), seed=0), False
    for count, numbers in enumerate((shards[shard] for shard in order), start=1):
        places = shuffled_numbers(range(min(len(numbers), ON_DISK.records // len(order))), len(numbers), seed=0)
        for record in spot_check(source, [numbers[place] for place in places]):
            if not isinstance(record, UnusableRecord):
                is_covered |= NEW_CAPTIONS in record.members
                yield record
        if is_covered and source.found.is_copied and count >= _ENOUGH_DOWNLOADS:
            return
