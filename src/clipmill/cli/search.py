import argparse
import json
from dataclasses import asdict

from clipmill.cli.arguments import add_allow_import
from clipmill.config.flags import add_flag, add_flags, typed_options
from clipmill.terminal import log, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR (--text TEXT | --image FILE) [options]"
    add = parser.add_argument
    add("store", metavar="DIR", help="A folder that `clipmill embed` wrote, on disk or in a bucket")
    query = parser.add_mutually_exclusive_group(required=True)
    query.add_argument("--text", help="Find the images that match this text")
    query.add_argument("--image", metavar="FILE", help="Find the images that look like this one")
    add("-k", type=int, default=10, metavar="N", help="Number of images to list (default: 10)")
    add("--json", action="store_true", help="Print a JSON line for each image")
    add("--batch-size", help=argparse.SUPPRESS)
    add_flag(parser, "model", "Where the model that made the embeddings is now, if it has moved")
    add_flag(parser, "pretrained", "Where the model's file of weights is now, if it has moved")
    add_flag(parser, "precision", "Precision of the forward pass (default: fp32)")
    add_flag(parser, "workers", "Number of files to read at once (default: 4)")
    add_flags(parser, "device", "cache_dir")
    add_allow_import(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.batch_size:
        log.info("note: --batch-size has no effect: only the query is embedded.")

    from clipmill.run.search import search

    own = {name: getattr(arguments, name) for name in ("text", "image", "k", "allow_import")}
    own.update(typed_options(arguments))
    for hit in search(arguments.store, **own):
        plain = f"{hit.score:7.4f}  {hit.key}  {' '.join((hit.caption or '').split())[:100]}"
        print(json.dumps(asdict(hit)) if arguments.json else printable(plain.rstrip()))
