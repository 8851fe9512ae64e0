"""`--val-fraction`: which samples are held out. Stored runs depend on this exact choice, so it never changes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import InputError
from clipmill.options.base import resolved
from clipmill.options.data import READING_OPTIONS, ReadOptions
from clipmill.seeds import derive_seed, scramble
from clipmill.shards.index import cache_folder
from clipmill.sources.caption_join import JoinedSource
from clipmill.sources.file_list import FileList
from clipmill.sources.records import Chain, Record, Source, Team
from clipmill.sources.sample_keys import SampleKey, picture_id
from clipmill.sources.scan import Ids, scan
from clipmill.sources.spot_check import spot_check
from clipmill.sources.subset_source import SubsetSource
from clipmill.sources.tars import TarSource
from clipmill.terminal import log

Flags = NDArray[np.bool_]
_FEWEST_GROUPS = 2  # on either side: with one, there would be nothing to tell apart
_SURPRISING_FACTOR = 3


@dataclass(frozen=True)
class Selection:
    """Some of a source's records."""

    whole: Source
    numbers: Ids

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.whole.fingerprint.encode() + self.numbers.astype("<i8").tobytes()).hexdigest()[:16]

    def read(self, numbers: Sequence[int]) -> list[Record]:
        return self.whole.read(self.numbers[list(numbers)].tolist())


def read_ids(source: Source, key: SampleKey | None, options: ReadOptions, team: Team) -> tuple[Ids, Ids]:
    """Of each record's picture, and of its group. Without a key, each picture is a group."""

    def ids_of(record: Record) -> tuple[int, int]:
        picture = picture_id(record)
        return picture, key.group_of(record) if key else picture

    if key:
        team.on_main(lambda: key.require_in(spot_check(source), str(options.train_data)))
    stored = None
    if contents := team.on_main(lambda: _contents_id(source)):
        reading = options.model_dump_json(include={*READING_OPTIONS, "caption_per_line"})
        name = derive_seed(contents, reading, *((key.name, str(key.role)) if key else ()))
        stored = cache_folder(options.index_cache) / f"split-1-{name:016x}.npy"
    pictures, groups = scan(source, ids_of, "choosing validation samples", stored, team).T
    return pictures, groups


def choose_held_out(pictures: Ids, groups: Ids, options: ReadOptions) -> Flags:
    """A hash of the group decides, so its side depends neither on the order nor on the rest of the data."""
    fraction = resolved(options.val_fraction)
    draws = scramble(_joined_by_pictures(groups, pictures).astype(np.uint64), derive_seed("held out"))
    distinct = np.unique(draws)
    if len(distinct) < 2 * _FEWEST_GROUPS:
        raise InputError(
            f"--val-fraction needs at least {2 * _FEWEST_GROUPS} groups that share no image, and "
            f"{options.train_data} has {len(distinct)}. Name a finer column with --split-key (`image` splits by "
            "image), or give --val-data."
        )
    count = int(np.clip((distinct < fraction * 2.0**64).sum(), _FEWEST_GROUPS, len(distinct) - _FEWEST_GROUPS))
    is_held_out = draws < distinct[count]
    if not 1 / _SURPRISING_FACTOR < is_held_out.mean() / fraction < _SURPRISING_FACTOR:
        log.warning(
            f"--val-fraction {fraction:g} holds out {is_held_out.mean():.1%} of the samples: whole groups stay "
            f"together, and those that share an image count as one, which leaves {len(distinct):,}."
        )
    return is_held_out


def _joined_by_pictures(groups: Ids, pictures: Ids) -> Ids:
    """Groups that share a picture, directly or through others, all get the lowest of their ids."""
    order = np.argsort(pictures)
    by_picture, in_order = pictures[order], groups[order]
    is_link = (by_picture[1:] == by_picture[:-1]) & (in_order[1:] != in_order[:-1])
    distinct, numbers = np.unique(groups, return_inverse=True)
    links = np.searchsorted(distinct, np.stack([in_order[1:][is_link], in_order[:-1][is_link]], axis=1))
    parents = np.arange(len(distinct))

    def root_of(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    for link in np.unique(links, axis=0).tolist():
        low, high = sorted(map(root_of, link))
        parents[high] = low
    while not np.array_equal(above := parents[parents], parents):
        parents = above
    return distinct[parents[numbers]]


def _contents_id(source: Source) -> str | None:
    """Follows the pictures and all fields. None where that is unknown, so that nothing is cached."""
    if isinstance(source, Chain):
        parts = list(map(_contents_id, source.parts))
        return None if None in parts else str(parts)
    if isinstance(source, FileList):
        return source.checksum
    if isinstance(source, JoinedSource | SubsetSource) and not isinstance(source.whole, TarSource):
        return (whole := _contents_id(source.whole)) and whole + source.fingerprint
    return source.fingerprint if isinstance(source, TarSource | SubsetSource | JoinedSource) else None
