import argparse
import json
from dataclasses import fields

from clipmill.api.reshard import reshard, reshard_options
from clipmill.cli.arguments import add_workers, values_of
from clipmill.config.arguments import checked_arguments
from clipmill.curation.reshard_options import ReshardOptions
from clipmill.options.base import RawOptions
from clipmill.options.data import DEFAULT_MAX_IMAGE_PIXELS, DEFAULT_TABLE_PROB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -i DIR -o DIR [-s SUBSET.npy] [options]"
    add, stats = parser.add_argument, "{:08d}_stats.json"
    purpose = "Read this folder or pattern of shards. Join several with ::"
    add("-i", "--input-dir", required=True, metavar="DIR", help=purpose)
    add("-o", "--output-dir", required=True, metavar="DIR", help="Write the new shards to this folder")
    add(
        "-s",
        "--subset-file",
        metavar="FILE",
        help="Keep only the samples whose uids are in this .npy file (default: every sample)",
    )
    add("--shard-size", type=int, default=10000, metavar="N", help="Put N samples in a shard (default: 10000)")
    add("--shuffle", action="store_true", help="Shuffle all samples, in bounded memory")
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="Random seed for shuffling and for choosing captions (default: 0)",
    )
    add("--resize", type=int, metavar="N", help="Shrink larger images to N pixels on the longer side")
    add("--reencode", choices=("jpg", "png", "webp"), help="Store every image in this format")
    add_workers(parser)
    add("--part", metavar="I/N", help="Write only part I of the shards, as one of N parallel jobs")
    add("--merge", action="store_true", help="Finish the output folder, once all parts are done")
    add("--dry-run", action="store_true", help="Count the samples and shards, and write nothing but indexes")
    add("--overwrite", action="store_true", help="Replace any other shards in the output folder")
    add("--json", action="store_true", help="Print the counts as JSON")
    add("-v", "--verbose", action="count", default=0, help="Log each shard that is written")
    add("-q", "--quiet", action="count", default=0, help="Log only warnings and errors")

    add = parser.add_argument_group("New captions").add_argument
    add(
        "--caption-table",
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
    add("--caption-table-prob", type=float, default=DEFAULT_TABLE_PROB, metavar="P", help=purpose)

    add = parser.add_argument_group("Faces").add_argument
    add("--apply-blur", action="store_true", help="Blur the face boxes, and store those images as WebP")
    add("--inject-blur-metadata", action="store_true", help="Copy the face boxes into each sample's JSON")
    add("--blur-metadata-map", metavar="FILE", help="Find each shard's Parquet file in this JSON map")
    add(
        "--drop-missing-boxes",
        action="store_true",
        help="Leave out samples whose face boxes are unknown, instead of stopping",
    )
    purpose = "Encode WebP images with this quality, from 0 to 100 (default: 100)"
    add("--reencode-webp-quality", type=int, default=100, metavar="Q", help=purpose)

    add = parser.add_argument_group("Input and names").add_argument
    add("-n", "--num-shards", type=int, metavar="N", help="Read only N shards, chosen by number")
    add("--first-shard", type=int, default=0, metavar="N", help="Start at input shard number N (default: 0)")
    purpose = "Read only shards with names of this format (default: all tars, or {:08d}.tar if chosen by number)"
    add("--shard-format", metavar="FORMAT", help=purpose)
    purpose = "Name the output shards in this format (default: %(default)s)"
    add("--output-shard-format", default="{:08d}.tar", metavar="FORMAT", help=purpose)
    purpose = "Name the output shards' stats files in this format (default: %(default)s)"
    add("--output-shard-stats-format", default=stats, metavar="FORMAT", help=purpose)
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
        type=int,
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
    add("--max-image-pixels", type=int, default=DEFAULT_MAX_IMAGE_PIXELS, metavar="N", help=purpose)
    add("--index-cache", metavar="DIR", help="Keep the input's indexes in this folder")


def options_of(arguments: argparse.Namespace) -> ReshardOptions:
    """Reads no data."""
    return reshard_options(checked_arguments(reshard, _values(arguments)))


def run(arguments: argparse.Namespace) -> None:
    counts = vars(reshard(**_values(arguments)))
    line = "{samples:,} samples in {shards:,} shard(s)".format(**counts)
    if counts["missing_uids"]:
        line += f"; {counts['missing_uids']:,} uid(s) not in the pool"
    print(json.dumps(counts) if arguments.json else ("" if counts["finished"] else "planned: ") + line)


def _values(arguments: argparse.Namespace) -> RawOptions:
    values = values_of(arguments, *(field.name for field in fields(ReshardOptions)))
    return values | {"verbose": bool(arguments.verbose), "quiet": bool(arguments.quiet)}
