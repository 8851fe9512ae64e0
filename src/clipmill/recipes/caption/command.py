"""`clipmill caption`."""

import argparse
import json

from clipmill.cli.arguments import add_allow_import, add_store_flags
from clipmill.config.flags import add_flag, add_flags, typed_options
from clipmill.config.layers import merge_layers
from clipmill.embeddings.options import SOURCE_OPTIONS, store_config
from clipmill.errors import InputError, listing
from clipmill.options.base import flag_of
from clipmill.options.paths import absolute
from clipmill.recipes.caption.options import CaptionOptions, SearchOptions
from clipmill.storage.urls import place_of
from clipmill.terminal import printable

_OPTIONS = (*SearchOptions.model_fields, "pretrained", "batch_size", "device", "max_image_pixels", "cache_dir")
_DATA_OPTIONS = [name for name in SOURCE_OPTIONS if name not in _OPTIONS]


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
    add_flags(parser, *_OPTIONS)
    add_flag(parser, "precision", "Precision of the model (default: fp32)")
    add_store_flags(parser, required=False)
    add_flags(parser, *_DATA_OPTIONS)


def check(arguments: argparse.Namespace) -> CaptionOptions:
    """For a data set. Reads no data."""
    if arguments.images or arguments.json or not (arguments.data and arguments.output):
        raise InputError("Give images to print their captions, or else --data with -o, and no --json, for a table.")
    allowed = (*_OPTIONS, *_DATA_OPTIONS, "precision")
    config = store_config(arguments.model, arguments.data, typed_options(arguments), allowed)
    assert isinstance(config, CaptionOptions)
    return config


def run(arguments: argparse.Namespace) -> None:
    if arguments.images and not (arguments.data or arguments.output or arguments.overwrite):
        _print_captions(arguments)
    else:
        _write_table(arguments)


def _write_table(arguments: argparse.Namespace) -> None:
    config, folder = check(arguments), place_of(absolute(arguments.output))

    from clipmill.recipes.caption.caption_table import caption_data
    from clipmill.run.load import open_model

    opened = open_model(config, config.cache_dir, ema=arguments.ema, allowed=arguments.allow_import)
    caption_data(opened.built, opened.describe(), config, folder, overwrite=arguments.overwrite)


def _print_captions(arguments: argparse.Namespace) -> None:
    options = typed_options(arguments)
    if unused := [name for name in _DATA_OPTIONS if name in options]:
        raise InputError(f"{flag_of(unused[0])} has no effect without --data. Remove it.")
    config = merge_layers(("", {"precision": "fp32", **options, "model": arguments.model}))
    assert isinstance(config, CaptionOptions)

    from clipmill.sources.image_files import find_pictures

    pictures = find_pictures(arguments.images)

    from clipmill.recipes.caption.inference import caption_pictures
    from clipmill.run.load import open_model

    built = open_model(config, config.cache_dir, ema=arguments.ema, allowed=arguments.allow_import).built
    unreadable = []
    for path, caption, reason in caption_pictures(built, config, pictures):
        if reason:
            unreadable.append(f"{path}: {reason}")
        elif arguments.json:
            print(json.dumps({"image": path, "caption": caption}), flush=True)
        else:
            print("\t".join(printable(text).replace("\n", "\\n") for text in (path, caption)), flush=True)
    if unreadable:
        raise InputError(f"{len(unreadable):,} of {len(pictures):,} images have no caption:{listing(unreadable)}")
