"""Opening shards for the lane order, which takes their sample counts and no index."""

import contextlib
import hashlib
import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from clipmill.errors import ClipmillError, InputError, listing
from clipmill.options.data import ReadOptions
from clipmill.parallel import map_in_threads
from clipmill.shards.counts import (
    UNKNOWN,
    CountReader,
    count_in_parquet,
    count_in_stats,
    listed_counts,
    reachable_files,
    uids_in_parquet,
)
from clipmill.shards.index import ENTRY, cache_folder, cached_index
from clipmill.shards.layouts import Layout
from clipmill.shards.members import NeededMembers
from clipmill.shards.patterns import PIPE, first_compressed
from clipmill.shards.pool import StoredSample
from clipmill.shards.tar import BLOCK
from clipmill.shards.unpack import is_compressed
from clipmill.shards.whole import FILE, NO_FILE, WholeShards
from clipmill.sources.first_look import FirstSample, first_samples
from clipmill.sources.records import Record, Team, share_of
from clipmill.sources.tars import record_of
from clipmill.storage.files import open_stream, publish_text, status_of, statuses_of, threads_for
from clipmill.storage.node_cache import NodeCache, name_for
from clipmill.storage.service import Status
from clipmill.storage.urls import is_url
from clipmill.terminal import log, progress, track

_COUNTED_AT_ONCE = 4
_COUNTED_BETWEEN_SAVES = 256
_OR_ALLOW_DAMAGE = "or pass --allow-damaged-shards to use what is left."
_is_dry_run = ContextVar("is_dry_run", default=False)


class NeedsDownloadError(InputError):
    """A dry run cannot open this data."""


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Within this, no shard is downloaded. What only the shards can tell is estimated."""
    token = _is_dry_run.set(True)
    try:
        yield
    finally:
        _is_dry_run.reset(token)


def is_dry_run() -> bool:
    return _is_dry_run.get()


@dataclass(frozen=True)
class ShardSet:
    """Shards that have been found and checked, but not counted: a subset has no need of that."""

    shards: WholeShards
    files: Sequence[str] | None  # of which commands may have none
    lost: frozenset[int]
    first: list[FirstSample]
    needed: NeededMembers
    options: ReadOptions

    @property
    def names(self) -> Sequence[str]:
        return self.shards.names

    @property
    def is_remote(self) -> bool:
        return is_url((self.files or self.names)[0]) or self.files is None

    @property
    def is_copied(self) -> bool:
        """Into the node's cache."""
        return self.is_remote or self.names[0].startswith(PIPE) or first_compressed(self.names[:1]) is not None

    @cached_property
    def fingerprint(self) -> str:
        opening = [(sample.key, sorted(sample.sizes.items())) for sample in self.first]
        return hashlib.sha256(self.shards.files["size"].tobytes() + ascii(opening).encode()).hexdigest()[:16]

    @cached_property
    def version(self) -> str:
        """Changes when a shard is written anew."""
        files = xxhash.xxh3_128_hexdigest(self.shards.files.tobytes()) if self.files else ""
        return name_for(self.names[0].partition("?")[0], self.names[-1].partition("?")[0], self.fingerprint, files)

    def counts(self, team: Team) -> NDArray[np.int64]:
        """Every rank calls this, and makes its share of the requests."""
        counts, readers = team.on_main(self._listed)
        unknown = np.flatnonzero(counts == UNKNOWN)
        if len(unknown) and readers:
            own = [int(unknown[place]) for place in share_of(len(unknown), team)]
            counts[unknown] = np.concatenate(team.on_all(lambda: self._read_counts(own, readers)))
        if (counts == UNKNOWN).any():
            counts = self._counted(counts, team)
        if empty := np.flatnonzero((self.shards.files["size"] == 0) & (counts > 0)).tolist():
            faults = {place: f"is empty: its {counts[place]:,} samples are lost" for place in empty}
            team.on_main(partial(_report, self.names, faults, self.options.allow_damaged_shards))
            counts[empty] = 0
        return counts

    def first_records(self) -> list[Record]:
        samples = [StoredSample(sample.key, sample.members, sample.shard) for sample in self.first]
        images = self.needed.image
        return [record_of(sample, images) for sample in samples if any(name in sample.members for name in images)]

    def listed_uids(self, shard: int) -> NDArray[np.void] | None:
        """Without reading the shard."""
        if shard in self.lost:
            return np.zeros(0, ENTRY)
        if self.files and (entries := uids_in_parquet(self.files[shard])) is not None:
            return entries
        stored = self.shards.stored_contents(shard)
        return stored.entries if stored else None

    def uids(self, shard: int) -> NDArray[np.void]:
        listed = self.listed_uids(shard)
        return self.shards.contents(shard).entries if listed is None else listed

    def describe_cost(self, shards: NDArray[np.int64]) -> str:
        sizes = self.shards.files["size"][shards]
        amount = f" ({sizes.sum() / 1e9:,.3g} GB)" if self.files else ""
        return f"{'downloads' if self.is_remote else 'reads'} {len(shards):,} shard(s){amount} once, before step 1"

    def refuse_damage(self, shard: int, damage: str) -> None:
        if not self.options.allow_damaged_shards:
            self.shards.forget(shard)  # only this copy may be damaged: `curl -s` passes on an error page
            raise ClipmillError(
                f"{self.names[shard]} is damaged: it {damage}. Restore it, {_OR_ALLOW_DAMAGE} A run that has "
                "begun continues only while the shard keeps its size."
            )

    def _listed(self) -> tuple[NDArray[np.int64], list[CountReader]]:
        """What one file says of all shards, and the kinds of files that some of the others have."""
        counts = np.full(len(self.names), UNKNOWN)
        if self.files:
            counts = listed_counts(self.files, self.shards.files["size"])
        counts[list(self.lost)] = 0
        if not self.files or not len(unknown := np.flatnonzero(counts == UNKNOWN)):
            return counts, []
        tried = [self.files[place] for place in dict.fromkeys(unknown[[0, len(unknown) // 2, -1]].tolist())]
        readers: list[CountReader] = [
            count_in_stats,
            count_in_parquet,
            partial(_count_in_index, self.options.index_cache),
        ]
        # Those after the first kind that is there are asked only about the shards that lack it.
        return counts, list(itertools.dropwhile(lambda read: all(read(file) is None for file in tried), readers))

    def _read_counts(self, shards: list[int], readers: list[CountReader]) -> NDArray[np.int64]:
        files = self.files or self.names

        def read(shard: int) -> int:
            return next((count for reader in readers if (count := reader(files[shard])) is not None), UNKNOWN)

        found = map_in_threads(read, shards, threads_for(files[0]))
        return np.fromiter(track(found, "reading sample counts", len(shards)), np.int64)

    def _counted(self, counts: NDArray[np.int64], team: Team) -> NDArray[np.int64]:
        """The counts are saved as they come, so that no launch repeats this."""
        path = cache_folder(self.options.index_cache) / f"counts-1-{self.version}.json"

        def stored() -> dict[str, int]:
            with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
                return {place: int(count) for place, count in json.loads(path.read_bytes()).items()}
            return {}

        def save() -> None:
            with contextlib.suppress(OSError):  # it is only a cache
                path.parent.mkdir(parents=True, exist_ok=True)
                publish_text(path, json.dumps(known))

        known = team.on_main(stored)
        counts[list(map(int, known))] = list(known.values())
        if not len(unknown := np.flatnonzero(counts == UNKNOWN)):
            return counts
        cost = (
            f"Nothing states the sample count of {self.names[int(unknown[0])]}. Counting {self.describe_cost(unknown)}"
        )
        cure = "A sizes.json beside the shards, or img2dataset's stats files, would avoid that."
        if is_dry_run() and self.is_remote:
            log.warning(f"{cost}; this plan uses an estimate. {cure}")
            counts[unknown] = self._estimate(unknown)
            return counts
        team.on_main(lambda: (log.warning if self.is_remote else log.info)(f"{cost}. {cure}"))
        at_once = max(_COUNTED_BETWEEN_SAVES, 4 * _COUNTED_AT_ONCE * team.size)
        with progress("counting samples in shards", len(unknown)) as advance:
            for first in range(0, len(unknown), at_once):
                shards = unknown[first : first + at_once].tolist()
                own = [shards[place] for place in share_of(len(shards), team)]
                counts[shards] = found = list(itertools.chain(*team.on_all(partial(self._count, own))))
                known.update(zip(map(str, shards), found, strict=True))
                team.on_main(save)
                advance(len(shards))
        return counts

    def _count(self, shards: list[int]) -> list[int]:
        counts = []
        for shard, contents in zip(shards, map_in_threads(self.shards.contents, shards, _COUNTED_AT_ONCE), strict=True):
            if contents.summary.damage:
                self.refuse_damage(shard, contents.summary.damage)
            counts.append(len(contents.entries))
        return counts

    def _estimate(self, shards: NDArray[np.int64]) -> NDArray[np.int64]:
        if not self.files:
            return np.full(len(shards), -(-(self.options.train_num_samples or 10_000 * len(shards)) // len(shards)))
        stored = [sum(BLOCK + size + -size % BLOCK for size in sample.sizes.values()) for sample in self.first]
        return np.maximum(1, self.shards.files["size"][shards] * len(stored) // max(1, sum(stored)))


def open_shard_set(names: Sequence[str], needed: NeededMembers, options: ReadOptions, team: Team) -> ShardSet:
    """Missing and truncated files, and wrong extensions, show here. Every rank calls this."""
    files = team.on_main(lambda: reachable_files(names)) if names[0].startswith(PIPE) else names
    rows, faults = np.full(len(names), np.array((NO_FILE, 0, 0), FILE)), dict[int, str]()
    if files:
        shares = team.on_all(lambda: _examine(files, share_of(len(files), team)))
        rows = np.concatenate([own for own, _ in shares])
        faults = {place: fault for _, own in shares for place, fault in own.items()}
    else:
        rows["version"] = team.on_main(
            lambda: secrets.randbits(63)
        )  # nothing tells whether an earlier launch's copy is still right
    if faults:
        team.on_main(lambda: _report(names, faults, options.allow_damaged_shards))
    lost = frozenset(place for place in faults if rows["size"][place] == NO_FILE)
    shards = WholeShards(names, rows, NodeCache(options.shard_cache, options.shard_cache_gb), options.index_cache)
    present = ((names[place], int(rows["size"][place])) for place in range(len(names)) if place not in lost)
    found = ShardSet(shards, files, lost, team.on_main(lambda: first_samples(present)), needed, options)
    _check_members(found)
    return found


def _check_members(found: ShardSet) -> None:
    layouts = [Layout(tuple(sorted(sample.members)), (), 1, sample.key, False) for sample in found.first]
    if not any(map(found.needed.are_in, layouts)):
        found.needed.check([(found.names[0], layout) for layout in layouts], found.options.max_damaged_fraction)


def _count_in_index(cache: str | None, file: str) -> int | None:
    index = cached_index(file, cache, status_of(file))
    return index.summary.count if index else None


def _examine(files: Sequence[str], places: range) -> tuple[NDArray[np.void], dict[int, str]]:
    rows, faults = [], {}
    for place, status in zip(places, statuses_of([files[place] for place in places]), strict=True):
        if isinstance(status, OSError):
            is_missing = isinstance(status, FileNotFoundError)
            faults[place] = "is missing" if is_missing else f"cannot be read ({status.strerror})"
            status = Status(NO_FILE, 0)
        elif files[place].endswith(".tar") and status.size % BLOCK and not _is_packed(files[place]):
            faults[place] = f"is truncated at byte {status.size:,}"
        rows.append((status.size, status.modified_ns, xxhash.xxh3_64_intdigest(status.version.encode())))
    return np.array(rows, FILE), faults


def _is_packed(file: str) -> bool:
    with open_stream(file) as stored:
        return is_compressed(stored.peek(8))


def _report(names: Sequence[str], faults: dict[int, str], is_allowed: bool) -> None:
    lines = [f"{names[place]} {fault}" for place, fault in faults.items()]
    message = f"{len(faults):,} of {len(names):,} shards are missing or damaged:{listing(lines)}"
    if not is_allowed:
        raise InputError(f"{message}\nRestore them, {_OR_ALLOW_DAMAGE}")
    log.warning(message)
