import argparse
import json

from clipmill.cli.arguments import add_reading_flags, add_workers, number_in, reading_config
from clipmill.config.flags import add_flag
from clipmill.options.paths import absolute, absolute_sources
from clipmill.storage.journal import REJECTED
from clipmill.storage.urls import place_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE -o DIR [options]"
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="The data to pack: a table, a COCO caption file, a folder of images or tar files. Join several with ::",
    )
    add("-o", "--output-dir", required=True, metavar="DIR", help="Write the shards to this folder")
    add("--shard-size", type=number_in(1), default=10000, metavar="N", help="Put N samples in a shard (default: 10000)")
    add("--resize", type=number_in(1), metavar="N", help="Shrink larger images to N pixels on the longer side, as JPEG")
    add("--no-shuffle", action="store_true", help="Keep the samples in the source's order")
    add("--overwrite", action="store_true", help="Replace any other shards in the output folder")
    add("--json", action="store_true", help="Print the counts as JSON")
    add_workers(parser)
    add_flag(parser, "seed", "Random seed for shuffling the samples (default: 0)")
    add_reading_flags(parser, "subset")


def run(arguments: argparse.Namespace) -> None:
    sources = absolute_sources(arguments.source)
    config, folder = reading_config(arguments, sources), place_of(absolute(arguments.output_dir))

    from clipmill.curation.packer import PackOptions, pack

    shuffle = not arguments.no_shuffle
    options = PackOptions(arguments.shard_size, shuffle, arguments.resize, arguments.num_workers, arguments.overwrite)
    manifest = pack(sources, folder, config, options)
    with (folder / REJECTED).open("rb") as file:
        counts = {"samples": manifest.samples, "shards": len(manifest.paths), "rejected": sum(1 for _ in file)}
    line = "{samples:,} samples in {shards:,} shard(s); {rejected:,} row(s) or file(s) left out".format(**counts)
    print(json.dumps(counts) if arguments.json else line)
