"""All uids of a shard or a source. Finding the stable ones reads the data, so they are cached."""

import itertools
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from clipmill.seeds import derive_seed
from clipmill.shards.index import ENTRY, ShardSummary, cache_folder
from clipmill.shards.samples import ReadRanges, Span, read_samples
from clipmill.shards.subsets import UID
from clipmill.sources.file_list import FileList
from clipmill.sources.records import Record, Source, Team
from clipmill.sources.scan import scan
from clipmill.sources.uids import sample_uid
from clipmill.storage.files import publish

_SAMPLES_A_READ = 32


def with_stable_uids(
    cache: str | None, summary: ShardSummary, entries: NDArray[np.void], read: ReadRanges
) -> NDArray[np.void]:
    """All of a shard's index entries, each with a uid."""
    if not (lacking := np.flatnonzero(~entries["has_uid"]).tolist()):
        return entries
    path, uids = cache_folder(cache) / "uids-1" / f"{summary.digest}-{summary.modified_ns}", b""
    with suppress(OSError):
        uids = path.read_bytes()
    if len(uids) != len(lacking) * UID.itemsize:
        # Neighbours have the same distance from their place in the list.
        runs = itertools.groupby(enumerate(lacking), lambda pair: (pair[1] - pair[0], pair[0] // _SAMPLES_A_READ))
        parts = (entries[[place for _, place in run]] for _, run in runs)
        spans = (Span(int(part["start"][0]), int(part["end"][-1]), len(part)) for part in parts)
        uids = b"".join(sample_uid(*sample) for span in spans for sample in read_samples(read, [span], images=()))
        with suppress(OSError):  # it is only a cache
            path.parent.mkdir(parents=True, exist_ok=True)
            with publish(path) as file:
                file.write(uids)
    complete = entries.copy()
    complete["uid"][lacking], complete["has_uid"] = np.frombuffer(uids, UID), True
    return complete


def scan_uids(source: Source, cache: str | None, team: Team) -> NDArray[np.void]:
    """As index entries without byte ranges, for a source that has no index. Every rank calls this."""

    def halves(record: Record) -> list[int]:
        return np.frombuffer(sample_uid(record.key, record.members, record.image), "<i8").tolist()

    stored = None
    if isinstance(source, FileList):  # nothing tells whether any other source has changed
        name = team.on_main(lambda: derive_seed(source.checksum, source.identities_checksum))
        stored = cache_folder(cache) / "uids-1" / f"{name:016x}.npy"
    entries = np.zeros(len(source), ENTRY)
    if len(source):
        entries["uid"] = scan(source, halves, "finding uids", stored, team).astype("<i8").view(UID).ravel()
    entries["has_uid"] = True
    return entries
