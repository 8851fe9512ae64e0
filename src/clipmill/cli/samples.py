import argparse
import json
import os

from clipmill.api.samples import samples
from clipmill.cli.arguments import add_allow_import
from clipmill.config.flags import add_flag, add_flags, typed_options
from clipmill.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run folder, on disk or in a bucket")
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
    for sample in samples(
        arguments.run, arguments.step, allow_import=arguments.allow_import, **typed_options(arguments)
    ):
        replaces = f" (replaces {sample.replaces})" if sample.replaces else ""
        caption = " ".join(sample.caption.split())
        line = f"{sample.row:>5}  {os.path.basename(sample.shard)}  {sample.key}{replaces}  {caption}"
        fields = {name: value for name, value in vars(sample).items() if name != "details"}
        print(json.dumps(fields | sample.details) if arguments.json else printable(line))
