"""WebDataset tars as a source."""

from collections.abc import Sequence
from dataclasses import dataclass

from clipmill.errors import InputError
from clipmill.parallel import usable_cores
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.manifest import MANY_SHARDS
from clipmill.shards.members import NeededMembers
from clipmill.shards.pool import Pool, StoredSample
from clipmill.shards.samples import without_member
from clipmill.shards.validation import check_shards, summarize_shards
from clipmill.sources.exchange import share_indexes
from clipmill.sources.records import Record, Team, share_of


@dataclass(frozen=True)
class TarSource:
    pool: Pool
    image_extensions: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.pool)

    @property
    def fingerprint(self) -> str:
        return self.pool.fingerprint

    def read(self, numbers: Sequence[int]) -> list[Record]:
        return [record_of(sample, self.image_extensions) for sample in self.pool.read(numbers, self.image_extensions)]


def record_of(sample: StoredSample, image_extensions: Sequence[str]) -> Record:
    image = next(name for name in image_extensions if name in sample.members)
    return Record(sample.key, sample.shard, sample.members[image], without_member(sample.members, image))


def open_tars(
    catalog: ShardCatalog,
    needed: NeededMembers,
    team: Team,
    *,
    cache: str | None = None,
    processes: int = 1,
    allow_damaged_shards: bool = False,
    max_damaged_fraction: float = 0.0,
) -> TarSource:
    """Check the shards, and index those that need it, divided among the ranks. All reach the same verdict."""
    team.on_main(lambda: _refuse_early(catalog, needed, cache, max_damaged_fraction))
    shards = catalog.shards

    def examine_own_share() -> tuple[list[int], ShardCatalog]:
        places = catalog.unverified(share_of(len(shards), team), cache)
        names = [shards[place] for place in places]
        return places, ShardCatalog.from_summaries(
            names, summarize_shards(names, cache, min(processes, usable_cores()))
        )

    examined: list[int] = []
    shares = team.on_all(examine_own_share)
    for places, found in shares:
        catalog.update(places, found)
        examined += places
    if examined:
        share_indexes([(shards[place], catalog.expected(place)[1]) for place in shares[team.rank][0]], cache, team)
    checked = examined if len(shards) > MANY_SHARDS else range(len(shards))
    team.on_main(lambda: check_shards(catalog.summaries(checked), allow_damage=allow_damaged_shards, of=len(shards)))
    team.on_main(lambda: needed.check(catalog.totals(), max_damaged_fraction))
    pool = Pool(catalog, needed.can_use, cache)
    if not len(pool):
        raise InputError(f"There are no usable samples in {shards[0]}{' or the rest' if len(shards) > 1 else ''}.")
    return TarSource(pool, needed.image)


def _refuse_early(catalog: ShardCatalog, needed: NeededMembers, cache: str | None, max_fraction: float) -> None:
    """Wrong extensions show in the first shards: do not index a whole pool before saying so."""
    if not catalog.layout_sets:
        shards = catalog.shards[:2]
        first = list(ShardCatalog.from_summaries(shards, summarize_shards(shards, cache, processes=1)).totals())
        if max_fraction < 1 and not any(needed.are_in(layout) for _, layout in first):
            needed.check(first, max_fraction)
