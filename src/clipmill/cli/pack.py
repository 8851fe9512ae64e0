import argparse
import json

from clipmill.cli.arguments import add_reading_flags, add_workers, number_in, reading_config
from clipmill.options.paths import absolute
from clipmill.storage.journal import REJECTED
from clipmill.storage.urls import place_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE -o DIR [options]"
    parser.add_argument("source", metavar="SOURCE", help="a table, a COCO caption file, a folder of pictures, or tars")
    parser.add_argument("-o", "--output-dir", required=True, metavar="DIR")
    parser.add_argument("--shard-size", type=number_in(1), default=10000, metavar="N", help="samples a shard (10000)")
    parser.add_argument("--resize", type=number_in(1), metavar="N", help="shrink longer sides to N pixels, as JPEG")
    parser.add_argument("--no-shuffle", action="store_true", help="keep the source's order")
    parser.add_argument("--overwrite", action="store_true", help="replace other shards in the output folder")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")
    add_workers(parser)
    add_reading_flags(parser, "seed")


def run(arguments: argparse.Namespace) -> None:
    config, folder = reading_config(arguments, arguments.source), place_of(absolute(arguments.output_dir))

    from clipmill.curation.pack import PackOptions, pack

    shuffle = not arguments.no_shuffle
    options = PackOptions(arguments.shard_size, shuffle, arguments.resize, arguments.num_workers, arguments.overwrite)
    manifest = pack(absolute(arguments.source), folder, config, options)
    with (folder / REJECTED).open("rb") as file:
        counts = {"samples": manifest.samples, "shards": len(manifest.paths), "rejected": sum(1 for _ in file)}
    line = "{samples:,} samples in {shards:,} shard(s); {rejected:,} row(s) or file(s) left out".format(**counts)
    print(json.dumps(counts) if arguments.json else line)
