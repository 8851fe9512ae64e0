"""Any source as groups of pictures that belong together."""

import hashlib
import io
import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import DamagedSampleError, InputError, Problem
from clipmill.recipes.supcon.options import SupconOptions
from clipmill.recipes.supcon.outfits import list_groups, read_groups
from clipmill.seeds import derive_seed
from clipmill.shards.index import cache_folder
from clipmill.shards.members import NeededMembers, split_extensions
from clipmill.shards.samples import with_members
from clipmill.sources.autodetect import holds_shards, open_file_list, open_shards
from clipmill.sources.captions import json_fields
from clipmill.sources.file_list import FileList
from clipmill.sources.records import Chain, Record, Source, Team, share_of
from clipmill.sources.tars import TarSource
from clipmill.storage.files import publish
from clipmill.terminal import log, progress

_GROUP = "group number"  # a member that no tar has
_USUAL_KEYS = ("cls", "group", "label")
_NO_GROUP = -1
_RECORDS_A_READ = 256
_FEWEST_GROUPS_IN_A_TRIAL = 8


@dataclass(frozen=True)
class GroupedSource:
    """Numbers the records anew, group after group."""

    whole: Source
    numbers: NDArray[np.int64]  # in the whole
    starts: NDArray[np.int64]  # of each group, and then the end
    shard_count: int
    left_out: list[Problem]

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(
            self.whole.fingerprint.encode() + self.numbers.tobytes() + self.starts.tobytes()
        ).hexdigest()[:16]

    def read(self, numbers: Sequence[int]) -> list[Record]:
        groups = np.searchsorted(self.starts, numbers, side="right") - 1
        found = zip(self.whole.read(self.numbers[list(numbers)].tolist()), groups.tolist(), strict=True)
        return [each._replace(members=with_members(each.members, {_GROUP: b"%d" % group})) for each, group in found]


def group_of(record: Record) -> int:
    return int(record.members[_GROUP])


def open_groups(
    data: str, config: SupconOptions, team: Team, *, section: str, fewest: int, most_samples: int | None
) -> GroupedSource:
    """Groups of fewer than `fewest` pictures are counted and left out."""
    parts = [_open_part(name, config, team, section) for name in data.split("::")]
    labels = np.concatenate([_labels(part, config, team) for part in parts])
    taken = (
        _first_of_many_groups(labels, most_samples, fewest)
        if most_samples and most_samples < len(labels)
        else np.arange(len(labels))
    )
    labels = labels[taken]
    if (unlabelled := int((labels == _NO_GROUP).sum())) > config.max_damaged_fraction * len(labels):
        raise InputError(
            f"{unlabelled:,} of {len(labels):,} samples of {data} have no group. Name its field with --group-key."
        )
    distinct, sizes = np.unique(labels, return_counts=True)
    is_small = (sizes < fewest) & (distinct != _NO_GROUP)
    is_kept = ~is_small & (distinct != _NO_GROUP)
    if is_kept.sum() < 2:
        raise InputError(
            f"{data} has fewer than two groups of {fewest} pictures. Check --group-key and --items-per-group."
        )
    if is_small.any() or unlabelled:
        log.warning(
            f"{is_small.sum():,} group(s) of {data} with fewer than {fewest} pictures, "
            f"{sizes[is_small].sum():,} in all, and {unlabelled:,} picture(s) without a group are left out."
        )
    return GroupedSource(
        Chain(parts),
        taken[np.argsort(labels, kind="stable")[np.repeat(is_kept, sizes)]],
        np.concatenate([[0], sizes[is_kept].cumsum()]),
        sum(len(part.pool.shards) for part in parts if isinstance(part, TarSource)),
        [problem for part in parts if isinstance(part, FileList) for problem in part.problems],
    )


def _first_of_many_groups(labels: NDArray[np.int64], count: int, fewest: int) -> NDArray[np.int64]:
    """The first `count` samples, with a cap on each group's, because class folders come sorted."""
    order = np.argsort(labels, kind="stable")
    place_in_group = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    groups = min(_FEWEST_GROUPS_IN_A_TRIAL, len(np.unique(labels)))
    return np.sort(order[place_in_group < max(fewest, -(-count // groups))])[:count]


def _open_part(name: str, config: SupconOptions, team: Team, section: str) -> TarSource | FileList:
    if (groups := read_groups(name, config)) is not None:
        listing = list_groups(name, groups, section, config)
    elif not team.on_main(lambda: holds_shards(name)):
        options = config.model_copy(update={"csv_label_key": config.group_key or config.csv_label_key})
        listing = open_file_list(name, options, needs_labels=True, names_are_prompts=False)
    else:
        holders = (*map(str.lower, _keys(config)), "json")
        needed = NeededMembers(
            split_extensions(config.image_key), holders, cure="Name the group's member with --group-key"
        )
        if not isinstance(source := open_shards(name, needed, config, team), TarSource):
            raise InputError(f"Groups are drawn by position, and {name} is read in sequence. Give plain tars.")
        return source
    listing.check(config.max_damaged_fraction)
    return listing


def _keys(config: SupconOptions) -> tuple[str, ...]:
    return (config.group_key,) if config.group_key else _USUAL_KEYS


def _labels(part: TarSource | FileList, config: SupconOptions, team: Team) -> NDArray[np.int64]:
    """A hash of each record's group. For shards that takes a pass over them, so it is cached."""
    if isinstance(part, FileList):
        return np.array([derive_seed(label) for label in part.labels()], np.int64)
    keys = _keys(config)
    stored = cache_folder(config.index_cache) / f"groups-1-{derive_seed(part.fingerprint, *keys):016x}.npy"

    def cached() -> NDArray[np.int64] | None:
        with suppress(OSError, ValueError):
            return np.load(io.BytesIO(stored.read_bytes()), allow_pickle=False)
        return None

    def read_own_share() -> NDArray[np.int64]:
        own, labels = share_of(len(part), team), []
        with progress("reading groups", len(own)) as advance:
            for first in range(0, len(own), _RECORDS_A_READ):
                labels += [_label(record, keys) for record in part.read(own[first : first + _RECORDS_A_READ])]
                advance(min(_RECORDS_A_READ, len(own) - first))
        return np.array(labels, np.int64)

    if (labels := team.on_main(cached)) is None:
        labels = np.concatenate(team.on_all(read_own_share))
        if team.rank == 0:
            np.save(contents := io.BytesIO(), labels)
            with suppress(OSError):  # it is only a cache
                stored.parent.mkdir(parents=True, exist_ok=True)
                with publish(stored) as file:
                    file.write(contents.getvalue())
    return labels


def _label(record: Record, keys: tuple[str, ...]) -> int:
    members = (record.members.get(key.lower(), b"").decode(errors="replace") for key in keys)
    with suppress(DamagedSampleError):
        fields = (json_fields(record.members).get(key) for key in keys)
        texts = (str(value).strip() for value in itertools.chain(members, fields) if value is not None)
        return next((derive_seed(text) for text in texts if text), _NO_GROUP)
    return _NO_GROUP
