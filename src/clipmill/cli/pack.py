import argparse
import json

from clipmill.api.pack import PACK_OPTIONS, pack
from clipmill.cli.arguments import add_template_flag, add_workers, reading_options, values_of
from clipmill.config.flags import add_flag, add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE -o DIR [options]"
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="The data to pack: a table, a COCO caption file, a folder of images or tar files. Join several with ::",
    )
    add("-o", "--output-dir", required=True, metavar="DIR", help="Write the shards to this folder")
    add("--shard-size", type=int, default=10000, metavar="N", help="Put N samples in a shard (default: 10000)")
    add("--resize", type=int, metavar="N", help="Shrink larger images to N pixels on the longer side, as JPEG")
    add("--no-shuffle", action="store_true", help="Keep the samples in the source's order")
    add("--overwrite", action="store_true", help="Replace any other shards in the output folder")
    add("--json", action="store_true", help="Print the counts as JSON")
    add_workers(parser)
    add_flag(parser, "seed", "Random seed for shuffling the samples (default: 0)")
    add_template_flag(parser)
    add_flags(parser, *(name for name in PACK_OPTIONS if name != "seed"))


def run(arguments: argparse.Namespace) -> None:
    own = values_of(arguments, "shard_size", "resize", "overwrite", "num_workers") | reading_options(arguments)
    result = pack(arguments.source, arguments.output_dir, shuffle=not arguments.no_shuffle, **own)
    counts = {"samples": result.samples, "shards": result.shards, "rejected": result.rejected}
    line = "{samples:,} samples in {shards:,} shard(s); {rejected:,} row(s) or file(s) left out".format(**counts)
    print(json.dumps(counts) if arguments.json else line)
