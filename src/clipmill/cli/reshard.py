import argparse
import json
import logging
import re
from dataclasses import fields

from clipmill.cli.arguments import add_workers, number_in
from clipmill.curation.reshard_options import ReshardOptions
from clipmill.errors import InputError
from clipmill.options.common import DEFAULT_MAX_IMAGE_PIXELS
from clipmill.options.paths import absolute
from clipmill.storage.urls import place_of
from clipmill.terminal import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -i DIR -o DIR [-s SUBSET.npy] [options]"
    add, stats = parser.add_argument, "{:08d}_stats.json"
    add("-i", "--input-dir", required=True, type=absolute, metavar="DIR", help="a folder or a pattern of tar shards")
    add("-o", "--output-dir", required=True, type=lambda path: place_of(absolute(path)), metavar="DIR")
    add("-s", "--subset-file", type=absolute, metavar="FILE", help="the uids to keep (default: every sample)")
    add("--shard-size", type=number_in(1), default=10000, metavar="N", help="samples a shard (10000)")
    add("--shuffle", action="store_true", help="shuffle all samples, in bounded memory")
    add("--seed", type=number_in(0), default=0, metavar="N")
    add("--resize", type=number_in(1), metavar="N", help="shrink longer sides to N pixels")
    add("--reencode", choices=("jpg", "png", "webp"), help="store every picture in this format")
    add_workers(parser)
    add("--part", type=_part, metavar="I/N", help="write only this share of the shards, as one of N jobs")
    add("--merge", action="store_true", help="finish the folder once all parts are done")
    add("--dry-run", action="store_true", help="count, and write nothing but indexes")
    add("--overwrite", action="store_true", help="replace other shards in the output folder")
    add("--json", action="store_true", help="print the counts as JSON")
    add("-v", "--verbose", action="count", default=0, help="log each shard")
    add("-q", "--quiet", action="count", default=0, help="log only warnings")

    add = parser.add_argument_group("Faces").add_argument
    add("--apply-blur", action="store_true", help="blur the boxes; those pictures become WebP")
    add("--inject-blur-metadata", action="store_true", help="copy the boxes into each sample's JSON")
    add("--blur-metadata-map", type=absolute, metavar="FILE", help="which Parquet file has each shard's boxes")
    add("--drop-missing-boxes", action="store_true", help="leave out samples whose boxes are unknown, and go on")
    add("--reencode-webp-quality", type=number_in(0, 100), default=100, metavar="Q", help="(default: 100)")

    add = parser.add_argument_group("Input and names").add_argument
    add("-n", "--num-shards", type=number_in(1, 20_000_000), metavar="N", help="read N shards, by number")
    add("--first-shard", type=number_in(0), default=0, metavar="N")
    add("--shard-format", type=_tar_name, metavar="FORMAT", help="(default: all tars; by number, {:08d}.tar)")
    add("--output-shard-format", type=_tar_name, default="{:08d}.tar", metavar="FORMAT")
    add("--output-shard-stats-format", type=_name, default=stats, metavar="FORMAT")
    add("--write-shard-table", action="store_true", help="write the input's sizes into the input folder")
    add("--shard-table", default="sizes.json", metavar="NAME", help="the name of that file")
    add("--shard-stats-format", default=stats, metavar="FORMAT", help="not needed: the index has the input's sizes")
    add("--shuffle-bufsize", type=number_in(0), default=0, metavar="N", help="above 0, the same as --shuffle")
    add("--allow-damaged-shards", action="store_true", help="use what is left of missing or truncated shards")
    add("--max-image-pixels", type=number_in(0), default=DEFAULT_MAX_IMAGE_PIXELS, metavar="N", help="0 for no limit")
    add("--index-cache", type=absolute, metavar="DIR", help="where the input's indexes are kept")


def options_of(arguments: argparse.Namespace) -> ReshardOptions:
    options = ReshardOptions(**{field.name: getattr(arguments, field.name) for field in fields(ReshardOptions)})
    if bool(options.part) + options.merge + options.overwrite > 1:
        raise InputError("Give only one of --part, --merge and --overwrite. Empty the folder first, and merge last.")
    if options.blur_metadata_map and not options.needs_boxes:
        raise InputError("--blur-metadata-map does nothing alone. Add --apply-blur or --inject-blur-metadata.")
    if options.blur_metadata_map and not place_of(options.blur_metadata_map).is_file():
        raise InputError(f"--blur-metadata-map: there is no file at {options.blur_metadata_map}.")
    if options.output_shard_format == options.output_shard_stats_format:
        raise InputError("--output-shard-stats-format must differ from --output-shard-format.")
    return options


def run(arguments: argparse.Namespace) -> None:
    options = options_of(arguments)

    from clipmill.curation.reshard import reshard

    level = log.level
    log.setLevel(logging.WARNING if options.quiet else level)
    try:
        counts = reshard(options)
    finally:
        log.setLevel(level)
    line = "{samples:,} samples in {shards:,} shard(s); {missing_uids:,} uid(s) not in the pool".format(**counts)
    print(json.dumps(counts) if arguments.json else ("" if counts["finished"] else "planned: ") + line)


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
