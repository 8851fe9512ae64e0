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
    purpose = (
        "Two images are duplicates if their cosine similarity is at least T. With 1, only identical images or "
        f"embeddings are (default: {DEFAULT_THRESHOLD})"
    )
    add("--threshold", type=float, metavar="T", help=purpose)
    purpose = (
        "Also drop the images that are near duplicates of an image in these embedding stores, such as those of "
        "evaluation sets"
    )
    add("--against", nargs="+", action="extend", metavar="DIR2", help=purpose)
    add("--leaks-only", action="store_true", help="Drop only what --against finds, and keep the duplicates")
    add(
        "--subset",
        metavar="F.npy",
        help="Look only at the samples in this subset file. Filter first and deduplicate second, so that the one "
        "sample kept of a group is not filtered out later",
    )
    purpose = (
        "Which sample to keep of each group of duplicates: the best score, the largest image or the first "
        "sample (default: score)"
    )
    add("--prefer", choices=get_args(Preference), help=purpose)
    add(
        "--keep-captions",
        action="store_true",
        help="In each group of duplicates, keep one sample for each distinct caption. Use it for data that has a row "
        "for each caption of an image",
    )
    purpose = (
        "In a large embedding store, look for an image's duplicates in its N nearest clusters (default: "
        f"{DEFAULT_PROBES})"
    )
    add("--probes", type=int, metavar="N", help=purpose)
    add(
        "--exact",
        action="store_true",
        help="Compare all pairs of images even in a large embedding store, which takes quadratic time",
    )
    add("--arch", choices=get_args(Arch), help="In DataComp's metadata, use this model's embeddings (default: l14)")
    add(
        "--dropped",
        metavar="F.parquet",
        help="List each dropped sample with its reason and its match in this Parquet file",
    )
    add_page_flags(parser)
    add("--json", action="store_true", help="Print the counts as JSON")


def run(arguments: argparse.Namespace) -> None:
    from clipmill.curation.dedupe import dedupe

    result = dedupe(**{name: getattr(arguments, name) for name in DedupeOptions.model_fields})
    leaks = f", leaks {result.leaks:,}" if arguments.against else ""
    dropped = f"exact duplicates {result.exact_duplicates:,}, near duplicates {result.near_duplicates:,}{leaks}"
    plain = f"{result.samples:,} uids in {arguments.output}. Dropped: {dropped}"
    print(json.dumps(asdict(result)) if arguments.json else printable(plain))
