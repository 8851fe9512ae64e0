import argparse
import json
from dataclasses import asdict
from typing import get_args

from clipmill.cli.arguments import add_page_flags
from clipmill.curation.options import DEFAULT_PROBES, DEFAULT_THRESHOLD, Arch, DedupeOptions, Preference
from clipmill.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR -o KEEP.npy [options]"
    add = parser.add_argument
    add("store", metavar="DIR", help="A folder that `clipmill embed` wrote, or DataComp's metadata with its .npz files")
    add("-o", "--output", required=True, metavar="KEEP.npy", help="Write the uids of the kept samples to this file")
    purpose = f"Pictures whose cosine is at least T are duplicates (default: {DEFAULT_THRESHOLD})"
    add("--threshold", type=float, metavar="T", help=purpose)
    purpose = "Also drop the pictures that are near one in these stores, such as those of evaluation sets"
    add("--against", nargs="+", action="extend", metavar="DIR2", help=purpose)
    add("--leaks-only", action="store_true", help="Drop only what --against finds, and keep the duplicates")
    add("--subset", metavar="F.npy", help="Look only at these samples, such as those that a filter kept")
    purpose = "Of each group, keep the best score, the largest picture or the first sample (default: score)"
    add("--prefer", choices=get_args(Preference), help=purpose)
    add("--keep-captions", action="store_true", help="Of each group, keep one sample for each distinct caption")
    purpose = f"In a large store, search a picture's N nearest clusters (default: {DEFAULT_PROBES})"
    add("--probes", type=int, metavar="N", help=purpose)
    add("--exact", action="store_true", help="Compare all pairs also in a large store, which takes quadratic time")
    add("--arch", choices=get_args(Arch), help="In DataComp's metadata, use this model's embeddings (default: l14)")
    add("--dropped", metavar="F.parquet", help="List each dropped sample with its reason and its match in this file")
    add_page_flags(parser)
    add("--json", action="store_true", help="Print the counts as JSON")


def run(arguments: argparse.Namespace) -> None:
    from clipmill.curation.dedupe import dedupe

    result = dedupe(**{name: getattr(arguments, name) for name in DedupeOptions.model_fields})
    leaks = f", leaks {result.leaks:,}" if arguments.against else ""
    dropped = f"exact duplicates {result.exact_duplicates:,}, near duplicates {result.near_duplicates:,}{leaks}"
    plain = f"{result.samples:,} uids in {arguments.output}. Dropped: {dropped}"
    print(json.dumps(asdict(result)) if arguments.json else printable(plain))
