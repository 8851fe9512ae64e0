"""Handing files that one rank made to the ranks that do not share its disk."""

import contextlib
import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from clipmill.errors import ClipmillError
from clipmill.shards.index import private_indexes, store_private_index
from clipmill.sources.records import Team
from clipmill.storage.files import publish, read_ranges

_BYTES_AT_ONCE = 32 << 20
_INDEXES_AT_ONCE = 256


def share_file(path: Path, team: Team) -> None:
    """From the main rank. Each rank gives its own path."""
    is_lacking = not path.exists()
    if not any(team.on_all(lambda: is_lacking)):
        return
    size = team.on_main(lambda: path.stat().st_size)
    try:
        if is_lacking:
            path.parent.mkdir(parents=True, exist_ok=True)
        with publish(path) if is_lacking else contextlib.nullcontext() as file:
            for start in range(0, size, _BYTES_AT_ONCE):
                [piece] = team.on_main(partial(read_ranges, path, [(start, start + _BYTES_AT_ONCE)]))
                if file:
                    file.write(piece)
    except OSError as error:
        raise ClipmillError(f"Cannot write {path}: {error.strerror}. Give --index-cache a writable folder.") from None


def share_indexes(own: Sequence[tuple[str, str]], cache: str | None, team: Team) -> None:
    """`own` has each shard that this rank examined, with its digest. Otherwise the loaders would index them anew."""
    if team.size == 1:
        return

    def path_of(shard: str, digest: str) -> Path | None:
        return next((Path(str(i.path)) for i in private_indexes(shard, cache) if i.summary.digest == digest), None)

    offers = team.on_all(lambda: [pair for pair in own if path_of(*pair)])
    # Whoever sees both ends of a rank's share is taken to share its disk, or a large job would flood that.
    unseen = (offer for offer in offers if offer and not (path_of(*min(offer)) and path_of(*max(offer))))
    lacking, mine = {pair for offer in unseen for pair in offer if not path_of(*pair)}, set(own)
    wanted = sorted(set().union(*team.on_all(lambda: lacking)))

    def contents(pairs: list[tuple[str, str]]) -> dict[tuple[str, str], bytes]:
        return {pair: path.read_bytes() for pair in pairs if pair in mine and (path := path_of(*pair))}

    def store(shares: list[dict[tuple[str, str], bytes]]) -> None:
        for pair, stored in itertools.chain.from_iterable(share.items() for share in shares):
            if pair in lacking and not path_of(*pair):  # a rank of the same node may have been quicker
                store_private_index(pair[0], cache, stored)

    for first in range(0, len(wanted), _INDEXES_AT_ONCE):
        shares = team.on_all(partial(contents, wanted[first : first + _INDEXES_AT_ONCE]))
        team.on_all(partial(store, shares))
