"""Recognising what kind of data a path holds, and opening it."""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from clipmill.errors import InputError, first_line
from clipmill.options.base import changed_among
from clipmill.options.data import CAPTION_OPTIONS, DataOptions, ReadOptions
from clipmill.options.import_paths import DATASET
from clipmill.options.per_source import options_by_source
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.index import stored_indexes
from clipmill.shards.manifest import ManifestCache, has_manifest
from clipmill.shards.members import NeededMembers, split_extensions
from clipmill.shards.patterns import PIPE, find_shards, first_compressed, is_shard_name
from clipmill.sources.archives import files_in_folder, files_in_tar, is_packed
from clipmill.sources.caption_templates import fields_of
from clipmill.sources.captions import Captions
from clipmill.sources.file_list import FileList, is_image_name
from clipmill.sources.image_folders import list_images
from clipmill.sources.imported import ImportedSource
from clipmill.sources.records import Team
from clipmill.sources.shard_set import NeedsDownloadError, ShardSet, is_dry_run, open_shard_set
from clipmill.sources.stream import Stream, open_stream_source
from clipmill.sources.table_files import tables_at
from clipmill.sources.tables import READERS, list_tables
from clipmill.sources.tars import TarSource, open_tars
from clipmill.storage.files import statuses_of
from clipmill.storage.service import Status
from clipmill.storage.urls import is_url, place_of
from clipmill.terminal import log

_ENOUGH_TO_TELL = 1000

Part = TarSource | FileList | ShardSet | Stream | ImportedSource
PartOpener = Callable[[str, ReadOptions, Team], Part]


class _ReadWhole(NamedTuple):
    shards: Sequence[str]


def holds_shards(name: str) -> bool:
    """As opposed to a table, or a folder of images."""
    if name.startswith(DATASET):
        raise InputError(f"{name} is an imported dataset, which gives only pairs to train or validate on. Give files.")
    place = place_of(name)
    is_table = place.suffix.lower() in READERS
    if name.startswith(PIPE) or (is_url(name) and not is_table and re.search(r"^http|[{*?[]|\.t(ar|gz)", name)):
        return True
    if is_url(name) and has_manifest(place):
        return True
    if place.is_file():
        if not is_shard_name(name) and not is_table:
            raise InputError(f"{name} is not a .tar, nor one of {', '.join(READERS)}. Save it as one of those.")
        return not is_table
    if not place.is_dir():
        if tables_at(name):
            return False
        if is_table:
            raise InputError(f"There is no table at {name}.")
        return True
    if is_packed(place):
        return True
    # An image folder may hold the archive that it came in, and a folder of shards a stray image.
    tars = images = evidence = 0
    for file, _ in files_in_folder(place):
        tars += is_shard_name(file)
        images += is_image_name(file)
        evidence += is_image_name(file) and ("/" in file or (place / f"{os.path.splitext(file)[0]}.txt").is_file())
        if abs(tars - evidence) > _ENOUGH_TO_TELL:
            break
    if not tars:
        return not images and not tables_at(name)
    return evidence <= tars


def open_file_list(
    name: str,
    options: DataOptions,
    *,
    needs_labels: bool = False,
    needs_text: bool = True,
    names_are_prompts: bool = True,
    is_for_evaluation: bool = False,
    keeps_uncaptioned: bool = False,
) -> FileList:
    """List a table, a folder of images, or tars as loose files, however their members are named and ordered."""
    for template in options.caption_template:
        if not fields_of(template):
            raise InputError(f"The template {template!r} has no {{c}} for the class name. Try 'a photo of a {{c}}'.")
    listing = FileList(
        name,
        needs_labels=needs_labels,
        needs_text=needs_text,
        templates=options.caption_template,
        names_are_prompts=names_are_prompts,
        is_for_evaluation=is_for_evaluation,
        keeps_uncaptioned=keeps_uncaptioned,
    )
    several = options_by_source(options.model_copy(update={"train_data": name})) if "::" in name else [options]
    for part, own_options in zip(name.split("::"), several, strict=True):
        _list_files(part, listing, own_options)
    listing.finish()
    _check_class_names(listing, names_are_prompts)
    return listing


def _list_files(name: str, listing: FileList, options: DataOptions) -> None:
    place = place_of(name)
    if holds_shards(name):
        tars = find_shards(name, compressed=True)
        if listing.is_for_evaluation:
            refuse_download(tars, None)
        # Several tars are one tree, with a folder for each.
        root = tars[0] if len(tars) == 1 else os.path.dirname(min(tars))
        while not all(f"{tar}/".startswith(root.rstrip("/") + "/") for tar in tars):
            root = os.path.dirname(root)
        folders = {tar: tar.removeprefix(root).lstrip("/") for tar in tars}
        files = ((os.path.join(folders[tar], file), blob) for tar in tars for file, blob in files_in_tar(tar, listing))
        list_images(files, root, listing, options)
    elif tables := tables_at(name):
        list_tables(tables, listing, options)
    else:
        list_images(files_in_folder(place), name, listing, options)


def _check_class_names(listing: FileList, are_prompts: bool) -> None:
    names, shown = listing.class_names, ", ".join(listing.class_names[:5])
    if names and all(name.lower() in ("train", "val", "valid", "validation", "test") for name in names):
        raise InputError(f"The folders of {listing.origin} ({shown}) are splits, not classes. Give one, or --split.")
    if names and are_prompts and all(re.fullmatch(r"n?\d+", name) for name in names):
        log.warning(f"The classes of {listing.origin} ({shown}) are numbers, and go into the prompts as they are.")
    elif names and not listing.needs_labels:
        log.info(f"{len(names):,} classes in {listing.origin}, such as {shown}")


def open_pictures(name: str, options: ReadOptions, team: Team) -> Part:
    """Any source, whether or not its images have captions."""
    return open_pairs(name, options, team, picture_members(options))


def picture_members(options: DataOptions) -> NeededMembers:
    extensions = split_extensions(options.image_key)
    return NeededMembers(extensions, extensions, "Name theirs with --image-key")


def open_with_optional_captions(name: str, options: ReadOptions, team: Team) -> Part:
    if name.startswith(DATASET) or team.on_main(lambda: holds_shards(name)):
        return open_pictures(name, options, team)
    listing = list_with_optional_captions(name, options)
    listing.check(options.max_damaged_fraction)
    return listing


def list_with_optional_captions(name: str, options: DataOptions) -> FileList:
    try:
        return open_file_list(name, options, keeps_uncaptioned=True)
    except InputError as error:
        if changed_among(options, CAPTION_OPTIONS):
            raise
        pictures = open_file_list(name, options, needs_text=False)
        log.info(f"note: only the images of {name} are read. {first_line(error)}")
        return pictures


def open_pairs(name: str, options: ReadOptions, team: Team, images_alone: NeededMembers | None = None) -> Part:
    if options.caption_table and not images_alone:  # the table may have the captions that samples lack
        return open_with_optional_captions(name, options, team)
    if name.startswith(DATASET):
        return ImportedSource(name, options.train_data_args, "--train-data")
    if not team.on_main(lambda: holds_shards(name)):
        listing = open_file_list(name, options, needs_text=not images_alone)
        listing.check(options.max_damaged_fraction)
        return listing
    return open_shards(name, images_alone or Captions.from_options(options).members, options, team, usual_order=None)


def open_shards(
    name: str, needed: NeededMembers, options: ReadOptions, team: Team, usual_order: str | None = "indexed"
) -> TarSource | ShardSet | Stream:
    """With no order given, remote shards are read in lanes unless they have indexes."""
    order = options.data_order or usual_order
    found = team.on_main(lambda: _find(name, order, options))
    if isinstance(found, _ReadWhole):
        if order == "legacy":
            return open_stream_source(list(found.shards), needed, options, team)
        return open_shard_set(found.shards, needed, options, team)
    return open_tars(
        found,
        needed,
        team,
        cache=options.index_cache,
        processes=options.workers,
        allow_damaged_shards=options.allow_damaged_shards,
        max_damaged_fraction=options.max_damaged_fraction,
    )


def _find(name: str, order: str | None, options: ReadOptions) -> ShardCatalog | _ReadWhole:
    shards = find_shards(name, compressed=True, commands=True, manifests=(manifests := ManifestCache()))
    if options.stream or order == "lanes" or shards[0].startswith(PIPE):
        return _ReadWhole(shards)
    if compressed := first_compressed(shards):
        if any(shard.lower().endswith(".tar") for shard in shards):
            raise InputError(f"{compressed} lies among plain tars. Move it away, or pass --stream to read them all.")
        return _ReadWhole(shards)
    if is_url(shards[0]) and (not order or is_dry_run()) and not _are_indexed(shards, options.index_cache):
        if not order:
            return _ReadWhole(shards)
        raise InputError(
            f"The indexed order needs indexes, and a dry run downloads no shard. Run `clipmill index` on {name}."
        )
    return ShardCatalog.from_manifests(shards, manifests)


def refuse_download(shards: Sequence[str], cache: str | None) -> None:
    """In a dry run, for shards that are to be read by position."""
    if not (is_dry_run() and shards and is_url(shards[0])) or _are_indexed(shards, cache):
        return
    if isinstance(statuses_of(shards[:1])[0], Status):  # a missing one gets its usual error
        raise NeedsDownloadError(f"{shards[0]} has no index, and a dry run downloads no shard")


def _are_indexed(shards: Sequence[str], cache: str | None) -> bool:
    """Judged by a few. A shard that has changed since is indexed again."""
    tried = [shards[place] for place in dict.fromkeys((0, len(shards) // 2, len(shards) - 1))]
    present = [shard for shard, status in zip(tried, statuses_of(tried), strict=True) if isinstance(status, Status)]
    return bool(present) and all(any(stored_indexes(shard, cache)) for shard in present)
