"""Arguments that the data commands share."""

import argparse
from collections.abc import Callable

from clipmill.config.flags import add_flags, typed_options
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import with_absolute_paths
from clipmill.config.train_config import TrainConfig
from clipmill.options.common import READING_OPTIONS
from clipmill.parallel import usable_cores


def number_in(low: float, high: float = float("inf"), kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            most = f" and at most {high}" if high < float("inf") else ""
            raise argparse.ArgumentTypeError(f"must be at least {low}{most}")
        return value

    return number


def add_workers(parser: argparse.ArgumentParser) -> None:
    names = "-j", "--num-workers", "--workers"
    parser.add_argument(
        *names,
        type=number_in(0),
        default=usable_cores(),
        metavar="N",
        help="Number of worker processes (default: one for each CPU core)",
    )


def add_allow_import(parser: argparse.ArgumentParser) -> None:
    purpose = "Allow a stored model or run to import this package.module:name or file.py:name. Repeat it for several"
    parser.add_argument("--allow-import", action="append", default=[], metavar="PATH", help=purpose)


def add_page_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--html", metavar="FILE", help="Write an HTML page of the samples that were kept and dropped near the threshold"
    )
    add("--data", help="The data that has the images for --html (default: the data that the embeddings were made from)")


def add_store_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add = parser.add_argument
    add(
        "--data",
        required=required,
        help="The dataset to read: tar shards, a table or a folder of images. Join several with ::",
    )
    add("-o", "--output", required=required, metavar="DIR", help="Folder for the Parquet files, on disk or in a bucket")
    add("--overwrite", action="store_true", help="Replace what an earlier command stored in the output folder")


def add_reading_flags(parser: argparse.ArgumentParser, *others: str) -> None:
    parser.add_argument("--template", nargs="+", action="extend", metavar="TEXT", help="The same as --caption-template")
    add_flags(parser, *READING_OPTIONS, *others)


def reading_config(arguments: argparse.Namespace, data: str) -> TrainConfig:
    options = {"train_data": data, "caption_template": arguments.template} | typed_options(arguments)
    return with_absolute_paths(merge_layers(("", options)))
