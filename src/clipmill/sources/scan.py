"""One pass over a source that keeps a few integers of each record. The ranks share it, and it is cached."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from clipmill.sources.records import Record, Source, Team, share_of
from clipmill.storage.files import publish
from clipmill.storage.urls import Place
from clipmill.terminal import progress

Ids = NDArray[np.int64]
_RECORDS_A_READ = 64


def scan(
    source: Source, ids_of: Callable[[Record], int | Sequence[int]], purpose: str, stored: Place | None, team: Team
) -> Ids:
    """A row for each record. The name of `stored` must follow all that decides the result."""

    def cached() -> Ids | None:
        with suppress(OSError, ValueError, EOFError):
            return np.load(io.BytesIO(stored.read_bytes()), allow_pickle=False) if stored else None
        return None

    def read_own_share() -> list[Ids]:
        own, parts = share_of(len(source), team), []
        with progress(purpose, len(own)) as advance:
            for first in range(0, len(own), _RECORDS_A_READ):
                records = source.read(own[first : first + _RECORDS_A_READ])
                parts.append(np.array(list(map(ids_of, records)), np.int64))
                advance(len(records))
        return [np.concatenate(parts)] if parts else []

    if (ids := team.on_main(cached)) is None:
        ids = np.concatenate([part for share in team.on_all(read_own_share) for part in share])
        if stored and team.rank == 0:
            np.save(contents := io.BytesIO(), ids)
            with suppress(OSError):  # it is only a cache
                stored.parent.mkdir(parents=True, exist_ok=True)
                with publish(stored) as file:
                    file.write(contents.getvalue())
    return ids
