import argparse
import json
import logging
import re
from dataclasses import fields

from clipmill.cli.arguments import add_workers, number_in
from clipmill.curation.reshard_options import ReshardOptions
from clipmill.errors import InputError
from clipmill.options.common import DEFAULT_MAX_IMAGE_PIXELS, DEFAULT_TABLE_PROB
from clipmill.options.paths import absolute, absolute_sources
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -i DIR -o DIR [-s SUBSET.npy] [options]"
    add, stats = parser.add_argument, "{:08d}_stats.json"
    purpose = "Read this folder or pattern of shards. Join several with ::"
    add("-i", "--input-dir", required=True, type=absolute_sources, metavar="DIR", help=purpose)
    add("-o", "--output-dir", required=True, type=_folder, metavar="DIR", help="Write the new shards to this folder")
    add(
        "-s",
        "--subset-file",
        type=absolute,
        metavar="FILE",
        help="Keep only the samples whose uids are in this .npy file (default: every sample)",
    )
    add("--shard-size", type=number_in(1), default=10000, metavar="N", help="Put N samples in a shard (default: 10000)")
    add("--shuffle", action="store_true", help="Shuffle all samples, in bounded memory")
    add(
        "--seed",
        type=number_in(0),
        default=0,
        metavar="N",
        help="Random seed for shuffling and for choosing captions (default: 0)",
    )
    add("--resize", type=number_in(1), metavar="N", help="Shrink larger images to N pixels on the longer side")
    add("--reencode", choices=("jpg", "png", "webp"), help="Store every image in this format")
    add_workers(parser)
    add("--part", type=_part, metavar="I/N", help="Write only part I of the shards, as one of N parallel jobs")
    add("--merge", action="store_true", help="Finish the output folder, once all parts are done")
    add("--dry-run", action="store_true", help="Count the samples and shards, and write nothing but indexes")
    add("--overwrite", action="store_true", help="Replace any other shards in the output folder")
    add("--json", action="store_true", help="Print the counts as JSON")
    add("-v", "--verbose", action="count", default=0, help="Log each shard that is written")
    add("-q", "--quiet", action="count", default=0, help="Log only warnings and errors")

    add = parser.add_argument_group("New captions").add_argument
    add(
        "--caption-table",
        type=absolute,
        metavar="TABLE",
        help="A table of new captions by uid. Each sample's .txt is chosen at random between its own caption and the "
        "new ones",
    )
    add(
        "--caption-table-key",
        metavar="COLUMN",
        help="Column of --caption-table that has the captions (default: detected by its name)",
    )
    purpose = "Probability of using the new caption when a sample also has its own (default: %(default)s)"
    add("--caption-table-prob", type=number_in(0, 1, float), default=DEFAULT_TABLE_PROB, metavar="P", help=purpose)

    add = parser.add_argument_group("Faces").add_argument
    add("--apply-blur", action="store_true", help="Blur the face boxes, and store those images as WebP")
    add("--inject-blur-metadata", action="store_true", help="Copy the face boxes into each sample's JSON")
    add("--blur-metadata-map", type=absolute, metavar="FILE", help="Find each shard's Parquet file in this JSON map")
    add(
        "--drop-missing-boxes",
        action="store_true",
        help="Leave out samples whose face boxes are unknown, instead of stopping",
    )
    purpose = "Encode WebP images with this quality, from 0 to 100 (default: 100)"
    add("--reencode-webp-quality", type=number_in(0, 100), default=100, metavar="Q", help=purpose)

    add = parser.add_argument_group("Input and names").add_argument
    add("-n", "--num-shards", type=number_in(1, 20_000_000), metavar="N", help="Read only N shards, chosen by number")
    add("--first-shard", type=number_in(0), default=0, metavar="N", help="Start at input shard number N (default: 0)")
    purpose = "Read only shards with names of this format (default: all tars, or {:08d}.tar if chosen by number)"
    add("--shard-format", type=_tar_name, metavar="FORMAT", help=purpose)
    purpose = "Name the output shards in this format (default: %(default)s)"
    add("--output-shard-format", type=_tar_name, default="{:08d}.tar", metavar="FORMAT", help=purpose)
    purpose = "Name the output shards' stats files in this format (default: %(default)s)"
    add("--output-shard-stats-format", type=_name, default=stats, metavar="FORMAT", help=purpose)
    add("--write-shard-table", action="store_true", help="Write the input shards' sample counts into the input folder")
    add(
        "--shard-table",
        default="sizes.json",
        metavar="NAME",
        help="Name of the file for the input shards' sample counts (default: sizes.json)",
    )
    add(
        "--shard-stats-format",
        default=stats,
        metavar="FORMAT",
        help="Accepted for DataComp's scripts. It has no effect, because the index has the sample counts",
    )
    add(
        "--shuffle-bufsize",
        type=number_in(0),
        default=0,
        metavar="N",
        help="Accepted for DataComp's scripts. Any N above 0 means --shuffle",
    )
    add(
        "--allow-damaged-shards",
        action="store_true",
        help="Use the readable samples instead of stopping when shards are missing or truncated",
    )
    purpose = "When decoding, leave out images with more pixels than this; 0 means no limit (default: %(default)s)"
    add("--max-image-pixels", type=number_in(0), default=DEFAULT_MAX_IMAGE_PIXELS, metavar="N", help=purpose)
    add("--index-cache", type=absolute, metavar="DIR", help="Keep the input's indexes in this folder")


def options_of(arguments: argparse.Namespace) -> ReshardOptions:
    options = ReshardOptions(**{field.name: getattr(arguments, field.name) for field in fields(ReshardOptions)})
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


def run(arguments: argparse.Namespace) -> None:
    options = options_of(arguments)

    from clipmill.curation.resharder import reshard

    level = log.level
    log.setLevel(logging.WARNING if options.quiet else level)
    try:
        counts = reshard(options)
    finally:
        log.setLevel(level)
    line = "{samples:,} samples in {shards:,} shard(s); {missing_uids:,} uid(s) not in the pool".format(**counts)
    print(json.dumps(counts) if arguments.json else ("" if counts["finished"] else "planned: ") + line)


def _folder(text: str) -> Place:
    return place_of(absolute(text))


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError("give I/N, with I from 0 to N-1 or from 1 to N")
    return int(match[1]) % int(match[2]), int(match[2])


def _name(text: str) -> str:
    if not re.fullmatch(r"(?!\.)[^/{}]*\{0?(:0?\d{0,2}d?)?\}[^/{}]*", text):
        raise argparse.ArgumentTypeError("give a file name with a place for the number, such as {:08d}.tar")
    return text


def _tar_name(text: str) -> str:
    if not text.endswith(".tar"):
        raise argparse.ArgumentTypeError("a shard's name ends in .tar")
    return _name(text)
