"""`clipmill caption`."""

import argparse
import json

from clipmill.cli.arguments import add_allow_import
from clipmill.config.flags import add_flags, typed_options
from clipmill.config.layers import merge_layers
from clipmill.errors import InputError, listing
from clipmill.recipes.caption.options import CaptionOptions, SearchOptions
from clipmill.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL IMAGE... [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="A captioner's run folder, checkpoint or export, or a CoCa model")
    add("images", nargs="+", metavar="IMAGE", help="An image file, or a folder of them")
    add("--json", action="store_true", help="Print one JSON line for each image")
    add("--ema", action="store_true", help="Use the moving average of the weights that --ema-decay kept")
    add_allow_import(parser)
    add_flags(
        parser, *SearchOptions.model_fields, "pretrained", "batch_size", "device", "max_image_pixels", "cache_dir"
    )


def run(arguments: argparse.Namespace) -> None:
    config = merge_layers(("", typed_options(arguments) | {"model": arguments.model}))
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
        raise InputError(f"{len(unreadable):,} of {len(pictures):,} pictures have no caption:{listing(unreadable)}")
