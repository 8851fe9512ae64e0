"""Recognising what kind of data a path holds, and opening it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from clipmill.errors import InputError, Problem
from clipmill.options.common import DataOptions, ReadOptions
from clipmill.options.import_paths import DATASET
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.manifest import ManifestCache, has_manifest
from clipmill.shards.members import NeededMembers, split_extensions
from clipmill.shards.patterns import PIPE, find_shards, first_compressed, is_shard_name
from clipmill.sources.archives import files_in_folder, files_in_tar, is_packed
from clipmill.sources.caption_templates import fields_of
from clipmill.sources.captions import Captions
from clipmill.sources.file_list import FileList, is_image_name
from clipmill.sources.image_folders import list_images
from clipmill.sources.imported import ImportedSource
from clipmill.sources.json_keys import check_json_keys
from clipmill.sources.records import Head, Source, Team
from clipmill.sources.stream import Stream, open_stream_source
from clipmill.sources.subset_source import select_subset
from clipmill.sources.table_files import tables_at
from clipmill.sources.tables import READERS, list_tables
from clipmill.sources.tars import TarSource, open_tars
from clipmill.storage.urls import is_url, place_of
from clipmill.terminal import log

_ENOUGH_TO_TELL = 1000

Part = TarSource | FileList | Stream | ImportedSource
PartOpener = Callable[[str, ReadOptions, Team], Part]


@dataclass(frozen=True)
class OpenedParts:
    sources: list[Source]  # one for each `::` part
    shard_count: int
    left_out: list[Problem]  # the rows and files of tables and folders
    is_remote: bool  # some shards are read by position over a network
    streams: list[Stream]


def holds_shards(name: str) -> bool:
    """As opposed to a table, or a folder of images."""
    if name.startswith(DATASET):
        raise InputError(f"{name} is an imported data set, which gives only pairs to train or validate on. Give files.")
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
    )
    place = place_of(name)
    if holds_shards(name):
        tars = find_shards(name, compressed=True)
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
    listing.finish()
    _check_class_names(listing, names_are_prompts)
    return listing


def open_parts(options: ReadOptions, team: Team, open_part: PartOpener | None = None) -> OpenedParts:
    """Open and check each source of `--train-data`, and apply `--subset` and `--max-train-samples`."""
    names = (options.train_data or "").split("::")
    parts = [(open_part or _open_part)(name, options, team) for name in names]
    team.on_main(lambda: check_json_keys(parts, options))
    tars = [part for part in parts if isinstance(part, TarSource)]
    left_out = [problem for part in parts if isinstance(part, FileList) for problem in part.problems]
    sources: list[Source] = [*parts]
    if options.subset:
        sources = [*select_subset(sources, options.subset, options.index_cache, team)]
    streams, total = [part for part in parts if isinstance(part, Stream)], sum(map(len, sources))
    if options.max_train_samples and streams:
        raise InputError("--max-train-samples cannot cut shards that are read in sequence. Name fewer of them.")
    if options.max_train_samples and total:
        sources = [Head(part, -(-len(part) * options.max_train_samples // total)) for part in sources]
    shard_count = sum(len(part.pool.shards) for part in tars) + sum(len(stream.shards) for stream in streams)
    return OpenedParts(sources, shard_count, left_out, any(part.pool.is_remote for part in tars), streams)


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
    extensions = split_extensions(options.image_key)
    return _open_part(name, options, team, NeededMembers(extensions, extensions, "Name theirs with --image-key"))


def _open_part(name: str, options: ReadOptions, team: Team, images_alone: NeededMembers | None = None) -> Part:
    if name.startswith(DATASET):
        return ImportedSource(name, options.train_data_args, "--train-data")
    if not team.on_main(lambda: holds_shards(name)):
        listing = open_file_list(name, options, needs_text=not images_alone)
        listing.check(options.max_damaged_fraction)
        return listing
    return open_shards(name, images_alone or Captions.from_options(options).members, options, team)


def open_shards(name: str, needed: NeededMembers, options: ReadOptions, team: Team) -> TarSource | Stream:
    found = team.on_main(lambda: _find(name, options.stream))
    if isinstance(found, list):
        return open_stream_source(found, needed, options, team)
    return open_tars(
        found,
        needed,
        team,
        cache=options.index_cache,
        processes=options.workers,
        allow_damaged_shards=options.allow_damaged_shards,
        max_damaged_fraction=options.max_damaged_fraction,
    )


def _find(name: str, stream: bool) -> ShardCatalog | list[str]:
    """A plain list for shards that are to be read in sequence."""
    shards = find_shards(name, compressed=True, commands=True, manifests=(manifests := ManifestCache()))
    if stream or shards[0].startswith(PIPE):
        return list(shards)
    if compressed := first_compressed(shards):
        if any(shard.lower().endswith(".tar") for shard in shards):
            cure = "Move it away, or pass --stream to read them all in sequence."
            raise InputError(f"{compressed} lies among plain tars. {cure}")
        return list(shards)
    return ShardCatalog.from_manifests(shards, manifests)
