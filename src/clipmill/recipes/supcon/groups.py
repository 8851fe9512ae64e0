"""Any source as groups of pictures that belong together."""

import hashlib
import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import DamagedSampleError, InputError, Problem
from clipmill.options.base import resolved
from clipmill.recipes.supcon.options import SupconOptions
from clipmill.recipes.supcon.outfits import list_groups, read_groups
from clipmill.seeds import derive_seed
from clipmill.shards.index import cache_folder
from clipmill.shards.members import NeededMembers, split_extensions
from clipmill.shards.samples import with_members
from clipmill.sources.autodetect import holds_shards, open_file_list, open_shards
from clipmill.sources.captions import json_fields
from clipmill.sources.file_list import FileList
from clipmill.sources.held_out import choose_held_out, read_ids
from clipmill.sources.records import Chain, Record, Source, Team
from clipmill.sources.sample_keys import SampleKey
from clipmill.sources.scan import scan
from clipmill.sources.tars import TarSource
from clipmill.terminal import log

_GROUP = "group number"  # a member that no tar has
_USUAL_KEYS = ("cls", "group", "label")
_NO_GROUP = -1
_FEWEST_GROUPS_IN_A_TRIAL = 8


@dataclass(frozen=True)
class GroupedSource:
    """Numbers the records anew, group after group."""

    whole: Source
    numbers: NDArray[np.int64]  # in the whole
    starts: NDArray[np.int64]  # of each group, and then the end
    labels: NDArray[np.int64]  # a hash of each group's name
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
            f"{data} has fewer than two groups of {fewest} images. Check --group-key and --items-per-group."
        )
    if is_small.any() or unlabelled:
        log.warning(
            f"{is_small.sum():,} group(s) of {data} with fewer than {fewest} images, "
            f"{sizes[is_small].sum():,} in all, and {unlabelled:,} image(s) without a group are left out."
        )
    return GroupedSource(
        Chain(parts),
        taken[np.argsort(labels, kind="stable")[np.repeat(is_kept, sizes)]],
        np.concatenate([[0], sizes[is_kept].cumsum()]),
        distinct[is_kept],
        sum(len(part.pool.shards) for part in parts if isinstance(part, TarSource)),
        [problem for part in parts if isinstance(part, FileList) for problem in part.problems],
    )


def split_groups(source: GroupedSource, config: SupconOptions, team: Team) -> tuple[GroupedSource, GroupedSource]:
    """To train on, and held out. Only another `--split-key` can divide a group."""
    name = None if config.split_key == config.group_key else config.split_key
    key = SampleKey.named(name, "split_key", config) if name else None
    if config.max_train_samples:  # a trial reads no more than it uses
        pictures, groups = read_ids(source, key, config, team)
    else:
        pictures, groups = (ids[source.numbers] for ids in read_ids(source.whole, key, config, team))
    labels = np.repeat(source.labels, np.diff(source.starts))
    is_held_out = choose_held_out(pictures, groups if key else labels, config)
    held_out = np.flatnonzero(is_held_out)
    if config.val_num_samples and config.val_num_samples < len(held_out):
        held_out = held_out[_first_of_many_groups(labels[held_out], config.val_num_samples, 2)]

    def side(places: NDArray[np.int64], fewest: int, purpose: str) -> GroupedSource:
        distinct, sizes = np.unique(labels[places], return_counts=True)
        if (is_kept := sizes >= fewest).sum() < 2:
            raise InputError(
                f"--val-fraction leaves fewer than two groups of {fewest} images {purpose}. Change it or --split-key."
            )
        if lost := sizes[~is_kept].sum():
            log.warning(
                f"{lost:,} image(s) {purpose} are left out: too few of their group are on the same side of the split."
            )
        numbers, starts = source.numbers[places[np.repeat(is_kept, sizes)]], np.append(0, sizes[is_kept].cumsum())
        return replace(source, numbers=numbers, starts=starts, labels=distinct[is_kept])

    fewest = resolved(config.items_per_group)
    return side(np.flatnonzero(~is_held_out), fewest, "for training"), side(held_out, 2, "for validation")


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
            raise InputError(
                f"Sampling groups needs random access, and {name} is streamed. Give plain tars, without --stream."
            )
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
    return scan(part, lambda record: _label(record, keys), "reading groups", stored, team)


def _label(record: Record, keys: tuple[str, ...]) -> int:
    members = (record.members.get(key.lower(), b"").decode(errors="replace") for key in keys)
    with suppress(DamagedSampleError):
        fields = (json_fields(record.members).get(key) for key in keys)
        texts = (str(value).strip() for value in itertools.chain(members, fields) if value is not None)
        return next((derive_seed(text) for text in texts if text), _NO_GROUP)
    return _NO_GROUP
