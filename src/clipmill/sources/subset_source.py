"""A subset of a pool as a source, with no copy of the samples."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import InputError
from clipmill.seeds import derive_seed
from clipmill.shards.index import cache_folder
from clipmill.shards.subset_match import SubsetMatch, write_match
from clipmill.shards.subsets import read_subset, subset_checksum
from clipmill.sources.exchange import share_file
from clipmill.sources.lanes import LaneSource, Selection
from clipmill.sources.records import Head, Record, Source, Team
from clipmill.sources.shard_set import ShardSet, is_dry_run
from clipmill.sources.tars import TarSource
from clipmill.storage.files import publish_copy
from clipmill.storage.urls import Place, is_url
from clipmill.terminal import log

_MATCH, _MISSING = "match", "missing.txt"


@dataclass(frozen=True)
class SubsetSource:
    whole: TarSource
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
        firsts = self.whole.pool.first_numbers
        pairs = zip(shards.tolist(), within, strict=True)
        return self.whole.read(
            [firsts[shard] + int(match.places(first_shard + shard)[place]) for shard, place in pairs]
        )


def select_subset(parts: Sequence[Source | ShardSet], subset: str, cache: str | None, team: Team) -> list[Source]:
    """Match the subset against the sources' uids, once for the whole job. The result is cached for the next launch."""
    sources = [part for part in parts if isinstance(part, TarSource | ShardSet)]
    if len(sources) < len(parts):
        raise InputError("--subset needs tar shards with uids: not a table, a folder or shards read in sequence.")
    checksum = team.on_main(lambda: subset_checksum(subset))
    name = f"{derive_seed(checksum, *(source.fingerprint for source in sources)):016x}"
    firsts = [0, *itertools.accumulate(map(_shard_count, sources))]
    # An index's fingerprint passes over empty shards, and a shard set's over a change that keeps the sizes.
    versions = [s.version if isinstance(s, ShardSet) else s.pool.first_numbers.tobytes().hex() for s in sources]
    folder_name = f"subset-2-{derive_seed(name, *versions):016x}"
    folder = Path(str(cache_folder(None if is_url(cache) else cache)), folder_name)
    shared = cache_folder(cache) / folder_name
    if not team.on_main(lambda: _find_match(folder, shared)):
        if not team.on_main(lambda: _announce_cost(sources)):
            size = team.on_main(lambda: sum(map(len, read_subset(subset))))
            return _estimated(sources, size)
        team.on_main(lambda: _match(sources, firsts, subset, folder, shared))
    share_file(folder / _MATCH, team)
    match = SubsetMatch(folder / _MATCH)
    if not match.rows["kept"].any():
        raise InputError(f"None of the uids in {subset} is in the data. Each sample needs its `uid` in its .json.")
    if match.missing:
        log.warning(f"{match.missing:,} uid(s) of {subset} are not in the data, or unusable: see {shared / _MISSING}.")
    selected: list[Source] = []
    for source, (first, end) in zip(sources, itertools.pairwise(firsts), strict=True):
        selection, counts = Selection(match, first), match.rows["kept"][first:end]
        if isinstance(source, ShardSet):
            selected.append(LaneSource(source, counts, selection, checksum))
        else:
            selected.append(SubsetSource(source, selection, counts, name))
    return selected


def _shard_count(source: TarSource | ShardSet) -> int:
    return len(source.names if isinstance(source, ShardSet) else source.pool.shards)


def _find_match(folder: Path, shared: Place) -> bool:
    if not (folder / _MATCH).exists() and shared != folder and (shared / _MATCH).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        publish_copy(shared / _MATCH, folder / _MATCH)
    return (folder / _MATCH).exists()


def _announce_cost(sources: Sequence[TarSource | ShardSet]) -> bool:
    """False if matching would download shards in a dry run."""
    may_go_on = True
    for source in sources:
        if isinstance(source, ShardSet) and source.is_remote:
            present = np.setdiff1d(np.arange(len(source.names)), list(source.lost))
            if len(present) and source.listed_uids(int(present[0])) is None:
                may_go_on = not is_dry_run()
                log.warning(
                    f"No Parquet file or index lists the uids of {source.names[0]}. Finding them "
                    f"{source.describe_cost(present)}{'' if may_go_on else '; this plan takes all uids to be there'}."
                )
    return may_go_on


def _estimated(sources: Sequence[TarSource | ShardSet], uids: int) -> list[Source]:
    each = -(-uids // sum(map(_shard_count, sources)))
    return [
        LaneSource(s, np.full(len(s.names), each)) if isinstance(s, ShardSet) else Head(s, each * _shard_count(s))
        for s in sources
    ]


def _match(
    sources: Sequence[TarSource | ShardSet], firsts: list[int], subset: str, folder: Path, shared: Place
) -> None:
    readers: list[Callable[[int], NDArray[np.void]]] = [
        source.uids if isinstance(source, ShardSet) else source.pool.entries_of for source in sources
    ]

    def entries_of(shard: int) -> NDArray[np.void]:
        number = bisect.bisect_right(firsts, shard) - 1
        return readers[number](shard - firsts[number])

    folder.mkdir(parents=True, exist_ok=True)
    write_match(folder / _MATCH, folder / _MISSING, subset, firsts[-1], entries_of)
    if shared != folder:
        with contextlib.suppress(OSError):  # it is only a cache
            for name in (_MISSING, _MATCH):
                publish_copy(folder / name, shared / name)
