"""Arguments that the data commands share."""

import argparse
from typing import Any

from clipmill.config.flags import typed_options
from clipmill.parallel import usable_cores


def add_workers(parser: argparse.ArgumentParser) -> None:
    names = "-j", "--num-workers", "--workers"
    parser.add_argument(
        *names,
        type=int,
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


def add_template_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--template", nargs="+", action="extend", metavar="TEXT", help="The same as --caption-template")


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"caption_template": arguments.template} | typed_options(arguments)


def values_of(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """As keyword arguments for the command's function."""
    return {name: getattr(arguments, name) for name in names}
