import argparse
import json

from clipmill.api.index import index
from clipmill.config.flags import add_flags, typed_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="Index these tar shards, given as `train --train-data` takes them")
    parser.add_argument("--json", action="store_true", help="Print the counts as JSON")
    add_flags(parser, "index_cache", "allow_damaged_shards")


def run(arguments: argparse.Namespace) -> None:
    result = index(arguments.data, **typed_options(arguments))
    print(json.dumps(vars(result)) if arguments.json else f"{result.samples:,} samples in {result.shards:,} shard(s)")
