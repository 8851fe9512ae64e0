"""What training needs to know of each shard, in columns: every rank holds this for a million of them."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from clipmill.shards.index import ShardSummary, cached_index, is_private, stored_indexes
from clipmill.shards.layouts import Layout, distinct_layout_sets
from clipmill.shards.manifest import Manifest, ManifestCache, Paths
from clipmill.storage.files import status_of, statuses_of
from clipmill.storage.service import Status
from clipmill.storage.urls import is_url, place_of

_ROW = np.dtype([("size", "i8"), ("digest", "V16"), ("layout_set", "i4")])
_UNKNOWN = -1


class _LayoutSet(NamedTuple):
    layouts: Sequence[Layout]
    example: str  # the shard whose keys they name
    known_ns: int  # a shard that is newer may have changed


@dataclass
class ShardCatalog:
    shards: Sequence[str]
    rows: NDArray[np.void]
    layout_sets: list[_LayoutSet] = field(default_factory=list)
    damage: dict[int, str] = field(default_factory=dict)

    @classmethod
    def from_summaries(cls, shards: Sequence[str], summaries: Sequence[ShardSummary]) -> Self:
        distinct, numbers = distinct_layout_sets(each.layouts for each in summaries)
        rows = np.array([(s.size, bytes.fromhex(s.digest), n) for s, n in zip(summaries, numbers, strict=True)], _ROW)
        examples = [shards[place] for place in np.unique(numbers, return_index=True)[1]]
        damage = {place: each.damage for place, each in enumerate(summaries) if each.damage}
        newest = max((each.modified_ns for each in summaries), default=0)
        return cls(shards, rows, [_LayoutSet(*pair, newest) for pair in zip(distinct, examples, strict=True)], damage)

    @classmethod
    def from_manifests(cls, shards: Sequence[str], manifests: ManifestCache | None = None) -> Self:
        """With as much as the manifests beside the shards say."""
        manifests = ManifestCache() if manifests is None else manifests
        catalog, first = cls(shards, np.zeros(len(shards), _ROW)), 0
        catalog.rows["layout_set"] = _UNKNOWN
        by_folder = (list(group) for _, group in itertools.groupby(shards, os.path.dirname))
        for own in [shards] if isinstance(shards, Paths) else by_folder:
            if manifest := manifests[place_of(own[0]).parent]:
                catalog._take_from(manifest, own, catalog.rows[first : first + len(own)])
            first += len(own)
        return catalog

    def unverified(self, places: range, cache: str | None) -> list[int]:
        """Those shards that no manifest lists, or that have been touched since it did."""
        rows = self.rows[places.start : places.stop]
        listed = (places.start + np.flatnonzero(rows["layout_set"] != _UNKNOWN)).tolist()
        statuses = statuses_of([self.shards[place] for place in listed])
        intact = {place for place, status in zip(listed, statuses, strict=True) if self._agrees(place, status)}
        # A copy may have left the indexes behind, and workers would then each build them in the middle of the run.
        if intact and not all(self._has_index(place, cache) for place in {min(intact), max(intact)}):
            return list(places)
        return [place for place in places if place not in intact]

    def expected(self, place: int) -> tuple[Status, str]:
        """The shard's size, the latest time at which it may have been written, and its digest."""
        size, digest, layout_set = self.rows[place].tolist()
        return Status(size, self.layout_sets[layout_set].known_ns), digest.hex()

    def update(self, places: list[int], found: "ShardCatalog") -> None:
        self.rows[places] = found.rows
        self.rows["layout_set"][places] += len(self.layout_sets)
        self.layout_sets += found.layout_sets
        self.damage |= {places[number]: damage for number, damage in found.damage.items()}

    def summaries(self, places: Iterable[int]) -> dict[str, ShardSummary]:
        """Without their times, and with other shards' example keys."""
        summaries = {}
        for place in places:
            size, digest, number = self.rows[place].tolist()
            layouts = self.layout_sets[number].layouts
            summaries[self.shards[place]] = ShardSummary(size, 0, digest.hex(), layouts, self.damage.get(place))
        return summaries

    def counts(self, can_use: Callable[[Layout], bool]) -> NDArray[np.int64]:
        """For each shard, the number of samples whose layout passes."""
        by_set = [sum(layout.count for layout in each.layouts if can_use(layout)) for each in self.layout_sets]
        return np.array(by_set, np.int64)[self.rows["layout_set"]]

    def totals(self) -> Iterator[tuple[str, Layout]]:
        """Layouts that add up to all the samples, each with the shard of its first key."""
        for number, times in enumerate(np.bincount(self.rows["layout_set"]).tolist()):
            layouts, shard, _ = self.layout_sets[number]
            yield from ((shard, replace(layout, count=layout.count * times)) for layout in layouts if times)

    def _has_index(self, place: int, cache: str | None) -> bool:
        shard = self.shards[place]
        found = stored_indexes(shard, cache) if is_url(shard) else [cached_index(shard, cache, status_of(shard))]
        shared = (index for index in found if index and not is_private(index.path))
        return any(index.summary.digest == self.expected(place)[1] for index in shared)

    def _agrees(self, place: int, status: Status | OSError) -> bool:
        known, _ = self.expected(place)
        return isinstance(status, Status) and status.size == known.size and status.modified_ns <= known.modified_ns

    def _take_from(self, manifest: Manifest, shards: Sequence[str], rows: NDArray[np.void]) -> None:
        listed, known = manifest.rows, np.ones(len(shards), bool)
        if shards is not manifest.paths:
            places_by_path = {path: place for place, path in enumerate(manifest.paths)}
            places = np.array([places_by_path.get(shard, _UNKNOWN) for shard in shards])
            listed, known = listed[places], places != _UNKNOWN
        rows["size"], rows["digest"] = listed["bytes"], listed["digest"]
        rows["layout_set"] = np.where(known, listed["layouts"] + len(self.layout_sets), _UNKNOWN)
        examples = dict(zip(*np.unique(manifest.rows["layouts"], return_index=True), strict=True))
        for number, layouts in enumerate(manifest.layouts):
            self.layout_sets.append(
                _LayoutSet(layouts, manifest.paths[int(examples.get(number, 0))], manifest.written_ns)
            )
