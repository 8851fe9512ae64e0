import argparse
import json
import os

from clipmill.cli.arguments import add_allow_import
from clipmill.config.flags import add_flag, add_flags, typed_options
from clipmill.storage.urls import place_of
from clipmill.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=place_of, metavar="RUN", help="A run folder, on disk or in a bucket")
    parser.add_argument(
        "--step",
        type=int,
        required=True,
        metavar="K",
        help="The training step to list, counted from 1, as in metrics.jsonl",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON line for each sample")
    add_flag(parser, "train_data", "Where the run's training data is now, if it has moved")
    add_flag(parser, "caption_table", "Where the run's caption table is now, if it has moved")
    add_flag(parser, "teacher_embeddings", "Where the run's teacher embeddings are now, if they have moved")
    add_flags(parser, "index_cache")
    add_allow_import(parser)


def run(arguments: argparse.Namespace) -> None:
    from clipmill.run.step_samples import list_samples

    for entry in list_samples(arguments.run, arguments.step, typed_options(arguments), arguments.allow_import):
        replaces = f" (replaces {entry['replaces']})" if entry["replaces"] else ""
        caption = " ".join(entry["caption"].split())
        line = f"{entry['row']:>5}  {os.path.basename(entry['shard'])}  {entry['key']}{replaces}  {caption}"
        print(json.dumps(entry) if arguments.json else printable(line))
