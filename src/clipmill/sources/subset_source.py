"""A subset of a pool as a source, with no copy of the samples."""

import bisect
import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import InputError
from clipmill.seeds import derive_seed
from clipmill.shards.index import ENTRY, cache_folder
from clipmill.shards.pool import Complete, Pool
from clipmill.shards.subset_match import EntriesOf, SubsetMatch, uid_digest, write_match
from clipmill.sources.exchange import share_file
from clipmill.sources.lanes import LaneSource, Selection
from clipmill.sources.records import Head, Record, Source, Team
from clipmill.sources.shard_set import ShardSet, is_dry_run
from clipmill.sources.stream import Stream
from clipmill.sources.tars import TarSource
from clipmill.sources.uid_lists import scan_uids, with_stable_uids
from clipmill.sources.uids import SubsetFile
from clipmill.storage.files import publish_copy
from clipmill.storage.urls import Place, is_url
from clipmill.terminal import log

_MATCH, _MISSING = "match", "missing.txt"


@dataclass(frozen=True)
class SubsetSource:
    whole: Source
    whole_firsts: Sequence[int]  # the number there of each shard's first record
    selection: Selection
    counts: NDArray[np.int64]  # of each shard
    fingerprint: str

    @cached_property
    def _first_numbers(self) -> NDArray[np.int64]:
        return np.concatenate([[0], self.counts.cumsum()])

    def __len__(self) -> int:
        return int(self._first_numbers[-1])

    def read(self, numbers: Sequence[int]) -> list[Record]:
        match, first_shard = self.selection
        shards = np.searchsorted(self._first_numbers, numbers, side="right") - 1
        within = (np.asarray(numbers, np.int64) - self._first_numbers[shards]).tolist()
        firsts = self.whole_firsts
        pairs = zip(shards.tolist(), within, strict=True)
        return self.whole.read(
            [firsts[shard] + int(match.places(first_shard + shard)[place]) for shard, place in pairs]
        )


class _Shards(NamedTuple):
    """A source as matching sees it. One that has no shards counts as a single one."""

    shard_count: int
    fingerprint: str
    version: str  # of what the fingerprint passes over
    entries_of: EntriesOf
    first_numbers: Sequence[int] = (0,)


def select_subset(
    parts: Sequence[Source | ShardSet], subset: SubsetFile, cache: str | None, team: Team
) -> list[Source]:
    """Match the subset against the sources' uids, once for the whole job. The result is cached for the next launch."""
    if any(isinstance(part, Stream) for part in parts):
        raise InputError("--subset cannot choose among shards that are read in sequence. Start a new run.")
    sharded = [_as_shards(part, subset, cache, team) for part in parts]
    name = f"{derive_seed(subset.checksum, *(each.fingerprint for each in sharded)):016x}"
    firsts = [0, *itertools.accumulate(each.shard_count for each in sharded)]
    folder_name = f"subset-2-{derive_seed(name, *(each.version for each in sharded)):016x}"
    folder = Path(str(cache_folder(None if is_url(cache) else cache)), folder_name)
    shared = cache_folder(cache) / folder_name
    if not team.on_main(lambda: _find_match(folder, shared)):
        if not team.on_main(lambda: all(_announce_cost(part, subset) for part in parts)):
            each = -(-subset.size // firsts[-1])
            return [_estimated(part, own.shard_count, each) for part, own in zip(parts, sharded, strict=True)]
        team.on_main(lambda: _match(sharded, firsts, subset.path, folder, shared))
    share_file(folder / _MATCH, team)
    match = SubsetMatch(folder / _MATCH)
    _report(match, subset, shared / _MISSING)
    selected: list[Source] = []
    for part, own, (first, end) in zip(parts, sharded, itertools.pairwise(firsts), strict=True):
        selection, counts = Selection(match, first), match.rows["kept"][first:end]
        if isinstance(part, ShardSet):
            selected.append(LaneSource(part, counts, selection, subset.checksum))
        else:
            selected.append(SubsetSource(part, own.first_numbers, selection, counts, name))
    return selected


def _as_shards(part: Source | ShardSet, subset: SubsetFile, cache: str | None, team: Team) -> _Shards:
    complete = partial(with_stable_uids, cache) if subset.has_stable_uids else None
    if isinstance(part, ShardSet):  # its fingerprint passes over a change that keeps the sizes
        return _Shards(len(part.names), part.fingerprint, part.version, partial(_entries_in_lanes, part, complete))
    if isinstance(part, TarSource):  # and this one over empty shards
        pool, firsts = part.pool, part.pool.first_numbers
        entries_of = partial(_indexed_entries, pool, complete)
        return _Shards(len(pool.shards), part.fingerprint, firsts.tobytes().hex(), entries_of, firsts)
    entries = scan_uids(part, cache, team)
    return _Shards(1, f"{part.fingerprint} {uid_digest(entries)}", "", lambda _: (entries, entries))


def _indexed_entries(pool: Pool, complete: Complete | None, shard: int) -> tuple[NDArray[np.void], NDArray[np.void]]:
    entries = pool.entries_of(shard, complete)
    return entries, entries


def _entries_in_lanes(
    found: ShardSet, complete: Complete | None, shard: int
) -> tuple[NDArray[np.void], NDArray[np.void]]:
    listed = found.uids(shard)
    if not complete or listed["has_uid"].all():
        return listed, listed
    summary, entries = found.shards.stored_contents(shard) or found.shards.contents(shard)
    return entries, complete(summary, entries, partial(found.shards.read_ranges, shard))


def _find_match(folder: Path, shared: Place) -> bool:
    if not (folder / _MATCH).exists() and shared != folder and (shared / _MATCH).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        publish_copy(shared / _MATCH, folder / _MATCH)
    return (folder / _MATCH).exists()


def _announce_cost(part: Source | ShardSet, subset: SubsetFile) -> bool:
    """False if matching would download shards in a dry run."""
    if isinstance(part, ShardSet) and part.is_remote:
        present = np.setdiff1d(np.arange(len(part.names)), list(part.lost))
        listed = part.listed_uids(int(present[0])) if len(present) else np.zeros(0, ENTRY)
        if listed is not None and (not subset.has_stable_uids or listed["has_uid"].all()):
            return True
        name, cost = part.names[0], part.describe_cost(present)
    elif isinstance(part, TarSource) and part.pool.is_remote and subset.has_stable_uids:
        if part.pool.entries_of(0)["has_uid"].all():
            return True
        name, cost = part.pool.shards[0], f"downloads {part.pool.total_bytes / 1e9:,.3g} GB once, before step 1"
    else:
        return True
    estimate = "; this plan takes all uids to be there" if is_dry_run() else ""
    log.warning(f"No Parquet file or index lists the uids of {name}. Finding them {cost}{estimate}.")
    return not is_dry_run()


def _estimated(part: Source | ShardSet, shards: int, each: int) -> Source:
    return LaneSource(part, np.full(shards, each)) if isinstance(part, ShardSet) else Head(part, each * shards)


def _match(sharded: Sequence[_Shards], firsts: list[int], subset: str, folder: Path, shared: Place) -> None:
    def entries_of(shard: int) -> tuple[NDArray[np.void], NDArray[np.void]]:
        number = bisect.bisect_right(firsts, shard) - 1
        return sharded[number].entries_of(shard - firsts[number])

    folder.mkdir(parents=True, exist_ok=True)
    write_match(folder / _MATCH, folder / _MISSING, subset, firsts[-1], entries_of)
    if shared != folder:
        with contextlib.suppress(OSError):  # it is only a cache
            for name in (_MISSING, _MATCH):
                publish_copy(folder / name, shared / name)


def _report(match: SubsetMatch, subset: SubsetFile, missing: Place) -> None:
    if not (kept := int(match.rows["kept"].sum())):
        raise InputError(f"None of the uids in {subset.path} is in the data. {subset.how_it_matches}")
    if match.missing:
        doubt = f" Was it made from this data? {subset.how_it_matches}" if 2 * kept < subset.size else ""
        log.warning(
            f"{match.missing:,} uid(s) of {subset.path} are not in the data, or unusable: see {missing}. "
            f"That leaves {kept:,} of its {subset.size:,} samples.{doubt}"
        )
