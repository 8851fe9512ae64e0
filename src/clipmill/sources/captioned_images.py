"""Images with all their captions, for retrieval."""

from dataclasses import dataclass, replace

from clipmill.errors import InputError
from clipmill.options.evaluation import TaskOptions
from clipmill.options.import_paths import DATASET
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.manifest import ManifestCache
from clipmill.shards.patterns import PIPE, find_shards, first_compressed
from clipmill.sources.autodetect import holds_shards, open_file_list, refuse_download
from clipmill.sources.captions import Captions
from clipmill.sources.clip_benchmark import shards_to_score, stated_type
from clipmill.sources.imported import ImportedSource
from clipmill.sources.records import Chain, Source, Team
from clipmill.sources.splits import with_val_split
from clipmill.sources.tars import open_tars
from clipmill.storage.urls import place_of


@dataclass(frozen=True)
class CaptionedImages:
    name: str
    source: Source
    captions: Captions
    count: int  # the first records, which are the ones to use
    is_benchmark: bool = False  # published data, whose figures must keep their published definitions


def open_captioned(paths: str, options: TaskOptions, team: Team) -> CaptionedImages:
    """What `--train-data` takes, or CLIP_benchmark's retrieval layout. Streams cannot be shared out exactly."""
    names, captions = paths.split("::"), replace(Captions.from_options(options), field_weights=())
    has_layout = team.on_main(lambda: [_has_benchmark_layout(name) for name in names])
    if any(has_layout):
        if not all(has_layout) and not captions.per_line:
            raise InputError(
                f"{names[has_layout.index(True)]} has a caption on each line, and the rest of {paths} may not. "
                "Evaluate them apart, or pass --caption-per-line."
            )
        captions = replace(captions, per_line=True)
    source = Chain([_open_part(*part, captions, options, team) for part in zip(names, has_layout, strict=True)])
    count = min(len(source), options.val_num_samples or len(source))
    return CaptionedImages("::".join(place_of(name).name for name in names), source, captions, count, all(has_layout))


def _has_benchmark_layout(name: str) -> bool:
    root = place_of(name)
    if name.startswith(PIPE) or not root.is_dir():
        return False
    return stated_type(root) == "retrieval" or (root / "test" / "nshards.txt").is_file()


def _open_part(name: str, has_layout: bool, captions: Captions, options: TaskOptions, team: Team) -> Source:
    if name.startswith(DATASET):
        return ImportedSource(name, options.val_data_args, "--val-data")
    catalog = team.on_main(lambda: _find_tars(name, has_layout))
    if catalog is None:
        listing = open_file_list(name, with_val_split(options), is_for_evaluation=True)
        listing.check(options.max_damaged_fraction)
        return listing
    refuse_download(catalog.shards, options.index_cache)
    return open_tars(
        catalog,
        captions.members,
        team,
        cache=options.index_cache,
        processes=options.workers,
        max_damaged_fraction=options.max_damaged_fraction,
    )


def _find_tars(name: str, has_layout: bool) -> ShardCatalog | None:
    """None for what is listed instead: tables, folders and compressed tars."""
    if has_layout:
        return ShardCatalog.from_manifests(shards_to_score(place_of(name)))
    if not holds_shards(name):
        return None
    shards = find_shards(name, compressed=True, commands=True, manifests=(manifests := ManifestCache()))
    if shards[0].startswith(PIPE):
        raise InputError(
            f"{name} is a stream, and evaluation needs random access so that each sample counts once. Give the "
            "shards' path or URL, or copy them to disk."
        )
    return None if first_compressed(shards) else ShardCatalog.from_manifests(shards, manifests)
