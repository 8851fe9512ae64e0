"""Indexing many shards, and saying what is wrong with them before any is used."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from clipmill.errors import InputError, Problem, listing
from clipmill.parallel import map_in_order, map_in_threads
from clipmill.shards.index import ShardSummary, build_index, cached_index
from clipmill.shards.manifest import MANY_SHARDS
from clipmill.storage.files import publish_text, statuses_of, threads_for
from clipmill.storage.service import Status
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log, track
from clipmill.text_files import decode_text

_BYTES_WORTH_A_POOL = 1 << 29


def summarize_shards(shards: Sequence[str], cache: str | None, processes: int) -> list[ShardSummary]:
    """Each shard's summary. Indexes are stored one by one, so an interrupted build keeps what it has done."""
    statuses = dict(zip(shards, statuses_of(shards), strict=True))

    def stored_summary(shard: str) -> ShardSummary | None:
        if isinstance(status := statuses[shard], OSError):
            return _unreadable(status)
        return index.summary if (index := cached_index(shard, cache, status)) else None

    stored = track(map_in_threads(stored_summary, statuses, _threads(shards)), "reading indexes", len(statuses))
    summaries = {shard: summary for shard, summary in zip(statuses, stored, strict=True) if summary}
    unindexed = {shard: s.size for shard, s in statuses.items() if shard not in summaries and isinstance(s, Status)}
    if unindexed:
        processes = min(processes, len(unindexed)) if sum(unindexed.values()) > _BYTES_WORTH_A_POOL else 1
        built = map_in_order(partial(_build, cache=cache), unindexed, processes)
        summaries.update(zip(unindexed, track(built, "indexing shards", len(unindexed)), strict=True))
    return [summaries[shard] for shard in shards]


def stated_counts(shards: Sequence[str]) -> dict[str, int]:
    """What `sizes.json` says of each shard, or else img2dataset's stats file."""
    stated = size_tables(shards)
    return stated | _stats_files([shard for shard in shards if shard not in stated])


def shard_problems(summaries: dict[str, ShardSummary]) -> Iterator[Problem]:
    stated = size_tables(list(summaries))
    broken = [shard for shard, summary in summaries.items() if summary.damage or not summary.size]
    stated |= _stats_files([shard for shard in broken if shard not in stated])
    for shard, summary in summaries.items():
        expected = stated.get(shard)
        if damage := summary.damage or ("is empty" if expected and not summary.size else None):
            yield Problem("damaged shard", shard, f"{damage}: {_describe_loss(summary, expected)}")
        elif expected not in (None, summary.count):
            yield Problem("stale size", shard, f"has {summary.count:,} samples, not {expected:,}")
        elif not summary.count:
            yield Problem("empty shard", shard, "holds no samples")
    # A folder's listing cannot show a gap, but its size table can.
    others = [shard for shard in stated if shard not in summaries and not shard.startswith("http")]
    if len(others) > MANY_SHARDS:
        return
    for shard, status in zip(others, statuses_of(others), strict=True):
        if isinstance(status, FileNotFoundError):
            yield Problem("stale size", shard, f"is listed with {stated[shard]:,} samples, but does not exist")


def check_shards(summaries: dict[str, ShardSummary], *, allow_damage: bool, of: int | None = None) -> None:
    """Refuse missing and damaged shards unless they are allowed, and report stale size tables."""
    found = defaultdict(list)
    for kind, shard, reason in shard_problems(summaries):
        found[kind].append(f"{shard} {reason}")
    if stale := found["stale size"]:
        log.warning(f"sizes.json does not match the shards, so the index's counts are used:{listing(stale)}")
    if empty := found["empty shard"]:
        log.warning(f"{len(empty):,} shard(s) hold no samples:{listing(empty)}")
    if damaged := found["damaged shard"]:
        message = f"{len(damaged):,} of {of or len(summaries):,} shards are missing or damaged:{listing(damaged)}"
        if not allow_damage:
            raise InputError(f"{message}\nRestore them, or pass --allow-damaged-shards to use what is left.")
        log.warning(message)


def numbering_gaps(shards: Sequence[str]) -> Iterator[Problem]:
    series = defaultdict(list)
    for shard in shards:
        if numbered := re.fullmatch(r"(.*?)(\d+)\.tar", shard):
            series[numbered[1]].append((int(numbered[2]), shard))
    for members in series.values():
        for (before, shard), (after, _) in itertools.pairwise(sorted(members)):
            if after > before + 1:
                yield Problem("gap", shard, f"the {after - before - 1:,} shard number(s) after it are missing")


def update_size_tables(summaries: dict[str, ShardSummary], name: str) -> None:
    """Enter the counts in a table beside the shards; its other entries stay."""
    tables: dict[Place, dict[str, int]] = defaultdict(dict)
    for shard, summary in summaries.items():
        tables[place_of(shard).with_name(name)][os.path.basename(shard)] = summary.count
    for path, counts in tables.items():
        publish_text(path, json.dumps(read_counts(path) | counts, indent=1))


def _build(shard: str, cache: str | None) -> ShardSummary:
    try:
        return build_index(shard, cache).summary
    except OSError as error:
        return _unreadable(error)


def _unreadable(error: OSError) -> ShardSummary:
    damage = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
    return ShardSummary(size=0, modified_ns=0, digest="", layouts=(), damage=damage)


def _describe_loss(summary: ShardSummary, expected: int | None) -> str:
    if expected is not None and expected >= summary.count:
        return f"{expected - summary.count:,} of its {expected:,} samples are lost"
    return f"all after its first {summary.count:,} samples are lost" if summary.count else "all its samples are lost"


def _threads(shards: Sequence[str]) -> int:
    return threads_for(shards[0]) if shards else 1


def size_tables(shards: Sequence[str]) -> dict[str, int]:
    folders = dict.fromkeys(map(os.path.dirname, shards))
    tables = {folder: read_counts(place_of(folder) / "sizes.json") for folder in folders}
    return {os.path.join(folder, name): count for folder, table in tables.items() for name, count in table.items()}


def _stats_files(shards: Sequence[str]) -> dict[str, int]:
    files = [place_of(os.path.splitext(shard)[0] + "_stats.json") for shard in shards]
    found = zip(shards, map_in_threads(read_counts, files, _threads(shards)), strict=True)
    return {shard: stats["successes"] for shard, stats in found if "successes" in stats}


def read_counts(path: Place, read: Callable[[Place], bytes] = lambda path: path.read_bytes()) -> dict[str, int]:
    try:
        table = json.loads(decode_text(read(path)))
        return {name: int(count) for name, count in table.items() if str(count).isdecimal()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError):
        log.warning(f"{path} is not a readable JSON object, and is ignored.")
        return {}
