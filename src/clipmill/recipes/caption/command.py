"""`clipmill caption`."""

import argparse
import json

from clipmill.cli.arguments import add_allow_import, add_store_flags, values_of
from clipmill.config.flags import add_flag, add_flags, typed_options
from clipmill.errors import InputError
from clipmill.recipes.caption.api import DATA_OPTIONS, MODEL_OPTIONS, USAGE, caption, table_config
from clipmill.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL IMAGE... [options]\n       %(prog)s MODEL --data DATA -o DIR [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="A captioner's run folder, checkpoint or export, or a CoCa model")
    # With "*", argparse would not find pictures that follow a flag.
    add(
        "images", nargs="+", default=[], metavar="IMAGE", help="An image file to caption, or a folder of them"
    ).required = False
    add("--json", action="store_true", help="Print one JSON line for each image")
    add("--ema", action="store_true", help="Use the EMA weights, which a run keeps with --ema-decay")
    add_allow_import(parser)
    add_flags(parser, *MODEL_OPTIONS)
    add_flag(parser, "precision", "Precision of the model (default: fp32)")
    add_store_flags(parser, required=False)
    add_flags(parser, *DATA_OPTIONS)


def check(arguments: argparse.Namespace) -> None:
    """For a dataset. Reads no data."""
    if arguments.images or arguments.json or not (arguments.data and arguments.output):
        raise InputError(USAGE)
    table_config(arguments.model, arguments.data, typed_options(arguments))


def run(arguments: argparse.Namespace) -> None:
    def show(path: str, text: str) -> None:
        plain = "\t".join(printable(part).replace("\n", "\\n") for part in (path, text))
        print(json.dumps({"image": path, "caption": text}) if arguments.json else plain, flush=True)

    if not arguments.images:
        check(arguments)
    own = values_of(arguments, "data", "output", "overwrite", "ema", "allow_import")
    caption(arguments.model, arguments.images, on_caption=show, **own, **typed_options(arguments))
