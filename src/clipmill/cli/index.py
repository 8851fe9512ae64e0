import argparse
import json

from clipmill.config.flags import add_flags, typed_options
from clipmill.config.layers import merge_layers
from clipmill.options.paths import absolute
from clipmill.parallel import usable_cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="Index these tar shards, given as `train --train-data` takes them")
    parser.add_argument("--json", action="store_true", help="Print the counts as JSON")
    add_flags(parser, "index_cache", "allow_damaged_shards")


def run(arguments: argparse.Namespace) -> None:
    from clipmill.shards.patterns import find_shards
    from clipmill.shards.validation import check_shards, summarize_shards

    config = merge_layers(("", typed_options(arguments)))
    found = (shard for source in arguments.data.split("::") for shard in find_shards(absolute(source.strip())))
    shards = list(dict.fromkeys(found))
    summaries = summarize_shards(shards, config.index_cache and absolute(config.index_cache), usable_cores())
    check_shards(dict(zip(shards, summaries, strict=True)), allow_damage=config.allow_damaged_shards)
    counts = {"samples": sum(summary.count for summary in summaries), "shards": len(shards)}
    print(json.dumps(counts) if arguments.json else f"{counts['samples']:,} samples in {len(shards):,} shard(s)")
