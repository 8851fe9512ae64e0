"""Shards that are read whole, as a source. Its records are numbered by the shards' stated counts."""

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import ClipmillError
from clipmill.shards.pool import StoredSample
from clipmill.shards.samples import Span, read_samples, with_members
from clipmill.shards.subset_match import SubsetMatch, uid_digest
from clipmill.shards.tar import DamagedTarError
from clipmill.shards.whole import ShardContents
from clipmill.sources.caption_table import CaptionJoin
from clipmill.sources.records import Record, UnusableRecord
from clipmill.sources.shard_set import ShardSet, is_dry_run
from clipmill.sources.tars import record_of
from clipmill.terminal import log

_NOT_THERE = -1
_SHARDS_IN_MEMORY = 512
_MOST_WARNINGS = 5
_RECORDS_A_READ = 64


class Selection(NamedTuple):
    match: SubsetMatch
    first_shard: int  # of this source, in the match


@dataclass(frozen=True)
class LaneSource:
    """A place that a count promises and the shard lacks gives an `UnusableRecord`, whichever rank reads it."""

    found: ShardSet
    counts: NDArray[np.int64]  # of each shard
    selection: Selection | None = None
    subset_name: str = ""
    most: int | None = None
    added_members: Mapping[str, bytes] = field(default_factory=dict)
    join: CaptionJoin | None = None
    _places: OrderedDict[int, NDArray[np.int64]] = field(default_factory=OrderedDict)
    _warnings: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return int(self.first_numbers[-1])

    @cached_property
    def first_numbers(self) -> NDArray[np.int64]:
        firsts = np.concatenate([[0], self.counts.cumsum()])
        return firsts if self.most is None else firsts.clip(max=self.most)

    @property
    def fingerprint(self) -> str:
        described = f"lanes {self.found.fingerprint} {self.subset_name}".encode()
        if self.join:
            described += self.join.fingerprint.encode()
        return hashlib.sha256(described + self.first_numbers.astype("<i8").tobytes()).hexdigest()[:16]

    @cached_property
    def shards(self) -> list[str]:
        """Those that have records."""
        return [self.found.names[shard] for shard in np.flatnonzero(np.diff(self.first_numbers)).tolist()]

    def head(self, count: int) -> Self:
        return replace(self, most=count)

    def records_in(self, name: str) -> Iterator[Record]:
        if is_dry_run() and self.found.is_remote:
            yield from map(self._completed, self.found.first_records())
            return
        shard = self.found.names.index(name)
        numbers = range(*self.first_numbers[shard : shard + 2].tolist())
        for first in range(0, len(numbers), _RECORDS_A_READ):
            records = self.read(numbers[first : first + _RECORDS_A_READ])
            yield from (record for record in records if not isinstance(record, UnusableRecord))

    def prefetch(self, numbers: Sequence[int]) -> None:
        self.found.shards.prefetch(list(dict.fromkeys(self._shards_of(numbers))))

    def read(self, numbers: Sequence[int]) -> list[Record]:
        ordered = sorted(set(numbers))
        pairs = itertools.groupby(zip(self._shards_of(ordered), ordered, strict=True), lambda pair: pair[0])
        by_shard = {shard: [number for _, number in group] for shard, group in pairs}
        records: dict[int, Record] = {}
        for (shard, own), contents in zip(by_shard.items(), self.found.shards.open(list(by_shard)), strict=True):
            records.update(zip(own, self._read_in(shard, contents, own), strict=True))
        return [records[number] for number in numbers]

    def _completed(self, record: Record) -> Record:
        record = record._replace(members=with_members(record.members, self.added_members))
        return self.join(record) if self.join else record

    def _shards_of(self, numbers: Sequence[int]) -> list[int]:
        return (np.searchsorted(self.first_numbers, numbers, side="right") - 1).tolist()

    def _read_in(self, shard: int, contents: ShardContents, numbers: list[int]) -> Iterator[Record]:
        name, needed, first = self.found.names[shard], self.found.needed, int(self.first_numbers[shard])
        places = self._places_in(shard, contents)[[number - first for number in numbers]].tolist()
        entries = {place: contents.entries[place].tolist() for place in places if place != _NOT_THERE}
        layouts = {place: contents.summary.layouts[entry[2]] for place, entry in entries.items()}
        usable = {number: needed.can_use(layout) for number, layout in enumerate(contents.summary.layouts)}
        spans = {place: Span(entry[0], entry[1], 1) for place, entry in entries.items() if usable[entry[2]]}
        try:
            found = read_samples(partial(self.found.shards.read_ranges, shard), list(spans.values()), needed.image)
            samples = dict(zip(spans, found, strict=True))
        except (DamagedTarError, ValueError):
            raise ClipmillError(f"{name} has changed while it was in use. Restore it to continue this job.") from None
        for number, place in zip(numbers, places, strict=True):
            if place in samples:
                yield self._completed(record_of(StoredSample(*samples[place], name), needed.image))
            elif place == _NOT_THERE:
                reason = contents.summary.damage or "lacks a sample that its count or its uids promise"
                yield UnusableRecord.of(f"sample {number - first + 1}", name, f"the shard {reason}")
            else:
                problem = needed.problem_with(name, layouts[place])
                # An empty caption is no fault, and in the indexed order does not count as one either.
                reason = problem.reason if problem and problem.kind != "empty text" else ""
                yield UnusableRecord.of(f"sample {place + 1}", name, reason)

    def _places_in(self, shard: int, contents: ShardContents) -> NDArray[np.int64]:
        """For each of the shard's records, its place in the tar."""
        if shard not in self._places:
            if len(self._places) >= _SHARDS_IN_MEMORY:
                self._places.popitem(last=False)
            self._check(shard, contents)
            places = (
                self._selected(shard, contents, self.selection) if self.selection else np.arange(self.counts[shard])
            )
            self._places[shard] = np.where(places < len(contents.entries), places, _NOT_THERE)
        return self._places[shard]

    def _selected(self, shard: int, contents: ShardContents, selection: Selection) -> NDArray[np.int64]:
        match, number = selection.match, selection.first_shard + shard
        places = match.places(number).astype(np.int64)
        if match.rows["digest"][number] == uid_digest(contents.entries):
            return places
        # The Parquet file has other samples than the tar, or another order.
        listed = self.found.uids(shard)
        if match.rows["digest"][number] != uid_digest(listed):
            name = self.found.names[shard]
            raise ClipmillError(f"The uids of {name} have changed since the subset was matched. Restore its files.")
        uids = contents.entries["uid"].tolist()
        place_of = {uids[place]: place for place in np.flatnonzero(contents.entries["has_uid"])[::-1].tolist()}
        return np.array([place_of.get(uid, _NOT_THERE) for uid in listed["uid"][places].tolist()], np.int64)

    def _check(self, shard: int, contents: ShardContents) -> None:
        name, stated, count = self.found.names[shard], int(self.counts[shard]), len(contents.entries)
        if damage := contents.summary.damage or (None if contents.summary.size else "is empty"):
            self.found.refuse_damage(shard, damage)
            self._warn(shard, "damage", f"{name} {damage}; the rest of it is lost.")
        elif not self.selection and count != stated:
            result = "The missing ones are replaced" if count < stated else "The further ones are left out"
            self._warn(shard, "count", f"{name} has {count:,} samples, not the {stated:,} that were stated. {result}.")
        needed = self.found.needed
        layouts = [each for each in contents.summary.layouts if needed.are_in(each) and not each.too_large]
        if blank := sum(layout.count for layout in layouts if not needed.can_use(layout)):
            self._warn(shard, "blank", f"{blank:,} sample(s) in {name} have an empty caption, and are replaced.")

    def _warn(self, shard: int, kind: str, message: str) -> None:
        earlier = sum(each.startswith(kind) for each in self._warnings)
        if earlier < _MOST_WARNINGS and f"{kind} {shard}" not in self._warnings:
            self._warnings.add(f"{kind} {shard}")
            log.warning(message + (" Further such shards are not named." if earlier + 1 == _MOST_WARNINGS else ""))
