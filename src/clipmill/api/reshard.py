import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from clipmill.config.arguments import PathName, public_function
from clipmill.curation.reshard_options import ReshardOptions
from clipmill.errors import InputError
from clipmill.options.base import RawOptions
from clipmill.options.data import DEFAULT_MAX_IMAGE_PIXELS, DEFAULT_TABLE_PROB
from clipmill.options.paths import absolute, absolute_sources
from clipmill.options.values import Count, PositiveCount, Share, as_sequence
from clipmill.parallel import usable_cores
from clipmill.storage.urls import place_of
from clipmill.terminal import log


def _name(text: str) -> str:
    if not re.fullmatch(r"(?!\.)[^/{}]*\{0?(:0?\d{0,2}d?)?\}[^/{}]*", text):
        raise ValueError("give a file name with a place for the number, such as {:08d}.tar")
    return text


def _tar_name(text: str) -> str:
    if not text.endswith(".tar"):
        raise ValueError("a shard's name ends in .tar")
    return _name(text)


NameFormat = Annotated[str, AfterValidator(_name)]
TarFormat = Annotated[str, AfterValidator(_tar_name)]


@dataclass(frozen=True)
class ReshardResult:
    """The size of the output, or of the planned output."""

    samples: int
    shards: int
    missing_uids: int  # of the subset, those that the pool lacks
    finished: bool  # False after a dry run or one part


@public_function()
def reshard(
    input_dir: PathName | Sequence[PathName],
    output_dir: PathName,
    subset_file: PathName | None = None,
    *,
    shard_size: PositiveCount = 10000,
    shuffle: bool = False,
    seed: Annotated[int, Field(ge=0)] = 0,
    resize: PositiveCount | None = None,
    reencode: Literal["jpg", "png", "webp"] | None = None,
    num_workers: Count | None = None,
    part: str | None = None,
    merge: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    verbose: bool = False,
    quiet: bool = False,
    caption_table: PathName | None = None,
    caption_table_key: str | None = None,
    caption_table_prob: Share = DEFAULT_TABLE_PROB,
    apply_blur: bool = False,
    inject_blur_metadata: bool = False,
    blur_metadata_map: PathName | None = None,
    drop_missing_boxes: bool = False,
    reencode_webp_quality: Annotated[int, Field(ge=0, le=100)] = 100,
    num_shards: Annotated[int, Field(ge=1, le=20_000_000)] | None = None,
    first_shard: Count = 0,
    shard_format: TarFormat | None = None,
    output_shard_format: TarFormat = "{:08d}.tar",
    output_shard_stats_format: NameFormat = "{:08d}_stats.json",
    write_shard_table: bool = False,
    shard_table: str = "sizes.json",
    shard_stats_format: str = "{:08d}_stats.json",
    shuffle_bufsize: Count = 0,
    allow_damaged_shards: bool = False,
    max_image_pixels: Count = DEFAULT_MAX_IMAGE_PIXELS,
    index_cache: PathName | None = None,
) -> ReshardResult:
    """Copy a subset of a DataComp pool into new shards. An unfinished output is continued.

    Args:
        input_dir: A folder or a pattern of shards, or a list of several.
        output_dir: The folder for the new shards, on disk or in a bucket.
        subset_file: Keep only the samples whose uids are in this .npy file.
        shard_size: The number of samples in a shard.
        shuffle: Shuffle all samples, in bounded memory.
        seed: The random seed for shuffling and for choosing captions.
        resize: Shrink larger images to this many pixels on the longer side.
        reencode: Store every image in this format.
        num_workers: The number of worker processes. By default, one for each CPU core.
        part: "I/N" writes only part I of the shards, as one of N parallel jobs.
        merge: Finish the output folder, once all parts are done.
        dry_run: Count the samples and shards, and write nothing but indexes.
        overwrite: Replace any other shards in the output folder.
        verbose: Log each shard that is written.
        quiet: Log only warnings and errors.
        caption_table: A table of new captions by uid.
        caption_table_key: The column of that table that has the captions.
        caption_table_prob: The probability of using the new caption when a sample also has its own.
        apply_blur: Blur the face boxes, and store those images as WebP.
        inject_blur_metadata: Copy the face boxes into each sample's JSON.
        blur_metadata_map: A JSON file that maps each shard to its Parquet file.
        drop_missing_boxes: Leave out samples whose face boxes are unknown, instead of stopping.
        reencode_webp_quality: The quality of WebP images, from 0 to 100.
        num_shards: Read only this many shards, chosen by number.
        first_shard: The number of the first input shard.
        shard_format: Read only shards with names of this format.
        output_shard_format: The format of the new shards' names.
        output_shard_stats_format: The format of the names of their stats files.
        write_shard_table: Write the input shards' sample counts into the input folder.
        shard_table: The name of the file for those counts.
        shard_stats_format: Accepted for DataComp's scripts. It has no effect.
        shuffle_bufsize: Accepted for DataComp's scripts. Any number above 0 means `shuffle`.
        allow_damaged_shards: Use the readable samples of missing or truncated shards.
        max_image_pixels: When decoding, leave out larger images. 0 means no limit.
        index_cache: The folder for the input's indexes.
    """
    options = reshard_options(locals())

    from clipmill.curation import resharder

    level = log.level
    log.setLevel(logging.WARNING if quiet else level)
    try:
        counts = resharder.reshard(options)
    finally:
        log.setLevel(level)
    return ReshardResult(counts["samples"], counts["shards"], counts["missing_uids"], bool(counts["finished"]))


def reshard_options(arguments: RawOptions) -> ReshardOptions:
    """From all arguments of `reshard`. Reads no data."""
    values = dict(arguments)
    for name in ("subset_file", "caption_table", "blur_metadata_map", "index_cache"):
        values[name] = values[name] and absolute(values[name])
    values["input_dir"] = absolute_sources("::".join(map(str, as_sequence(values["input_dir"]))))
    values["output_dir"] = place_of(absolute(values["output_dir"]))
    if values["num_workers"] is None:
        values["num_workers"] = usable_cores()
    if values["part"] is not None:
        values["part"] = _part(values["part"])
    options = ReshardOptions(**values)

    if [options.part is not None, options.merge, options.overwrite].count(True) > 1:
        raise InputError("Give only one of --part, --merge and --overwrite. Empty the folder first, and merge last.")
    if options.blur_metadata_map and not options.needs_boxes:
        raise InputError("--blur-metadata-map does nothing alone. Add --apply-blur or --inject-blur-metadata.")
    if options.blur_metadata_map and not place_of(options.blur_metadata_map).is_file():
        raise InputError(f"--blur-metadata-map: there is no file at {options.blur_metadata_map}.")
    if not options.caption_table and (options.caption_table_key or options.caption_table_prob != DEFAULT_TABLE_PROB):
        raise InputError("--caption-table-key and --caption-table-prob do nothing alone. Add --caption-table.")
    if options.output_shard_format == options.output_shard_stats_format:
        raise InputError("--output-shard-stats-format must differ from --output-shard-format.")
    return options


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"--part {text} is wrong: give I/N, with I from 0 to N-1 or from 1 to N.")
    return int(match[1]) % int(match[2]), int(match[2])
