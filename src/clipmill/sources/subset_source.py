"""A subset of a pool as a source, with no copy of the samples."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clipmill.errors import InputError
from clipmill.seeds import derive_seed
from clipmill.shards.index import cache_folder
from clipmill.shards.subsets import SubsetMatcher, subset_checksum
from clipmill.sources.records import Record, Source, Team
from clipmill.sources.tars import TarSource
from clipmill.storage.files import publish, publish_text, read_ranges
from clipmill.storage.urls import is_url
from clipmill.terminal import log, progress


@dataclass(frozen=True)
class SubsetSource:
    whole: TarSource
    numbers_file: Path  # 8 bytes for each selected sample
    count: int
    fingerprint: str

    def __len__(self) -> int:
        return self.count

    def read(self, numbers: Sequence[int]) -> list[Record]:
        stored = read_ranges(self.numbers_file, [(8 * number, 8 * number + 8) for number in numbers])
        return self.whole.read(np.frombuffer(b"".join(stored), "<u8").tolist())


def select_subset(parts: Sequence[Source], subset: str, cache: str | None, team: Team) -> list[SubsetSource]:
    """Match the subset against the sources' indexes. The result is cached for the next launch."""
    sources = [part for part in parts if isinstance(part, TarSource)]
    if len(sources) < len(parts):
        raise InputError("--subset needs indexed tar shards with uids: not a table, a folder or a stream.")
    name = team.on_main(lambda: f"{derive_seed(subset_checksum(subset), *(s.fingerprint for s in sources)):016x}")
    folder = Path(str(cache_folder(None if is_url(cache) else cache)), f"subset-1-{name}")
    team.on_main(lambda: _match(sources, subset, folder))
    counts, missing = _match(sources, subset, folder)  # again only on a node that does not share the cache
    if not any(counts):
        raise InputError(f"None of the uids in {subset} is in the data. Each sample needs its `uid` in its .json.")
    if missing:
        log.warning(f"{missing:,} uid(s) of {subset} are not in the data, or unusable: see {folder / 'missing.txt'}.")
    return [SubsetSource(sources[n], folder / f"{n}.numbers", count, name) for n, count in enumerate(counts)]


def _match(sources: Sequence[TarSource], subset: str, folder: Path) -> tuple[list[int], int]:
    if not (folder / "counts.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        matcher, counts = SubsetMatcher(subset, folder), []
        for n, pool in enumerate(source.pool for source in sources):
            with publish(folder / f"{n}.numbers") as file, progress("matching uids", len(pool)) as advance:
                for shard, entries in pool.entries():
                    numbers = pool.first_numbers[shard] + np.repeat(np.arange(len(entries)), matcher.copies(entries))
                    file.write(numbers.astype("<u8").tobytes())
                    advance(len(entries))
                counts.append(file.tell() // 8)
        publish_text(folder / "counts.json", json.dumps([counts, matcher.write_missing(folder / "missing.txt")]))
    counts, missing = json.loads((folder / "counts.json").read_text())
    return counts, missing
