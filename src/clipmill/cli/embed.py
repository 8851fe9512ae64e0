import argparse
from typing import get_args

from clipmill.cli.arguments import add_allow_import, add_store_flags, values_of
from clipmill.config.flags import add_flag, add_flags, typed_options
from clipmill.embeddings.options import EMBED_OPTIONS, LayoutName, StoreDtype, check_arch, store_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --data DATA -o DIR [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="The model: a run folder, a checkpoint, or anything that `train --model` takes")
    add_store_flags(parser, required=True)
    add(
        "--layout",
        choices=get_args(LayoutName),
        help="Also write a copy of the embeddings in this tool's layout, inside the output folder",
    )
    add("--arch", metavar="NAME", help="The model's name in the columns of --layout datacomp (default: l14)")
    add(
        "--store-dtype",
        choices=get_args(StoreDtype),
        default="float32",
        help="Data type of the stored embeddings. float16 halves their size",
    )
    add("--ema", action="store_true", help="Use the EMA weights, which a run keeps with --ema-decay")
    add_allow_import(parser)
    add_flag(parser, "precision", "Precision of the forward pass. amp_bf16 is faster on a GPU (default: fp32)")
    add_flag(
        parser,
        "views",
        "Also embed this many augmented views of each sample, to distil from with `train --teacher-embeddings`",
    )
    add_flags(parser, *(name for name in EMBED_OPTIONS if name not in ("precision", "views")))


def check(arguments: argparse.Namespace) -> None:
    """Reads no data."""
    check_arch(arguments.layout, arguments.arch)
    store_config(arguments.model, arguments.data, typed_options(arguments), EMBED_OPTIONS)


def run(arguments: argparse.Namespace) -> None:
    check(arguments)

    from clipmill.run.embed import embed

    own = values_of(arguments, "layout", "arch", "store_dtype", "overwrite", "ema", "allow_import")
    embed(arguments.model, arguments.data, arguments.output, **own, **typed_options(arguments))
