"""Checking that the data has the fields that `--json-text-key` names."""

import itertools
import math
from collections.abc import Iterator, Sequence

from clipmill.errors import InputError, did_you_mean
from clipmill.options.data import DataOptions
from clipmill.sources.captions import Captions
from clipmill.sources.records import Record, Source
from clipmill.sources.shard_set import ShardSet
from clipmill.sources.spot_check import spot_check, within_budget
from clipmill.sources.stream import Stream
from clipmill.terminal import log


def check_json_keys(sources: Sequence[Source | ShardSet], options: DataOptions) -> None:
    captions = Captions.from_options(options)
    if not captions.json_fields:
        return
    seen: set[str] = set()
    count = 0
    for records in itertools.zip_longest(*map(_some_records, sources)):
        for record in filter(None, records):
            seen |= captions.keys_in(record)
            count += 1
        if seen.issuperset(captions.json_fields):
            return
    if not count:
        return
    missing = next(name for name in captions.json_fields if name not in seen)
    fields = f"The fields are {', '.join(sorted(seen)[:20]) or 'none'}.{did_you_mean(missing, seen)}"
    size = sum(math.inf if isinstance(source, ShardSet) else len(source) for source in sources)
    if count >= size or seen.isdisjoint(captions.json_fields):
        raise InputError(f"None of {count:,} samples has {missing!r}, which --json-text-key names. {fields}")
    # In a large pool, it may be a field that only a few samples have.
    log.warning(f"None of {count:,} samples that were tried has {missing!r}, which --json-text-key names. {fields}")


def _some_records(source: Source | ShardSet) -> Iterator[Record]:
    if isinstance(source, ShardSet):
        return iter(source.first_records())
    if isinstance(source, Stream):  # to read it by number would use up its first records
        return within_budget(source.records_in(source.shards[0]))
    return spot_check(source)
