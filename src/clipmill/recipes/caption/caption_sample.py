"""The captions of training data, or of an even sample of it, read ahead of the run."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from clipmill.errors import DamagedSampleError
from clipmill.parallel import map_in_order
from clipmill.sources.captions import MAX_CAPTION_CHARACTERS, Captions
from clipmill.sources.lanes import LaneSource
from clipmill.sources.records import Record, Source, Team, share_of
from clipmill.sources.stream import Stream
from clipmill.terminal import progress

_NEIGHBOURS = 64  # that cost one read
_WORTH_WORKERS = 100_000


def sample_captions(parts: Sequence[Source], captions: Captions, most: int, team: Team, workers: int = 1) -> list[str]:
    """Those of about `most` records. The ranks share the work, and get the same list however many they are."""
    total = sum(map(len, parts))
    if min(most, total) <= _WORTH_WORKERS:
        workers = 0
    jobs = [(n, job) for n, part in enumerate(parts) for job in _jobs(part, -(-len(part) * most // total))]

    def read_own_share() -> list[str]:
        found: list[str] = []
        own = [jobs[number] for number in share_of(len(jobs), team)]
        with progress("reading captions", len(own)) as advance:
            for texts in map_in_order(partial(_read, parts, captions), own, workers):
                found += texts
                advance(1)
        return found

    return list(itertools.chain(*team.on_all(read_own_share)))


def _jobs(part: Source, count: int) -> list[range | tuple[str, int]]:
    """Runs of records that are spread over the whole; or for a stream, how many to take from each shard's start."""
    if isinstance(part, Stream | LaneSource):
        # In lanes a shard is downloaded whole, so more of it is used.
        each = _NEIGHBOURS if isinstance(part, Stream) else max(_NEIGHBOURS, len(part) // len(part.shards) // 4)
        shards = part.shards[:: max(1, len(part.shards) * each // count)]
        return [(shard, len(part) if count >= len(part) else -(-count // len(shards))) for shard in shards]
    runs = -(-min(count, len(part)) // _NEIGHBOURS)
    starts = [len(part) * number // runs for number in range(runs + 1)]
    return [range(start, end)[: min(_NEIGHBOURS, count)] for start, end in itertools.pairwise(starts)]


def _read(parts: Sequence[Source], captions: Captions, job: tuple[int, range | tuple[str, int]]) -> list[str]:
    part, which = parts[job[0]], job[1]
    records: Iterator[Record]
    if isinstance(which, range):
        records, first = iter(part.read(which)), which.start
    else:
        assert isinstance(part, Stream | LaneSource)
        records, first = itertools.islice(part.records_in(which[0]), which[1]), 0
    found: list[str] = []
    for seed, record in enumerate(records, start=first):
        with suppress(DamagedSampleError):  # training accounts for it when its turn comes
            found += [text for text in captions.all_of(record, seed) if len(text) <= MAX_CAPTION_CHARACTERS]
    return found
