import argparse
import json
from dataclasses import fields

from clipmill.cli.arguments import add_workers, number_in
from clipmill.errors import InputError
from clipmill.storage.urls import place_of
from clipmill.terminal import log

NAMES = (
    *("no_filter", "basic_filter", "clip_score", "laion2b", "image_based", "image_based_intersect_clip_score"),
    *("intersection", "union"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --metadata-dir DIR --name NAME --save-path F.npy [options]"
    add = parser.add_argument
    add("--name", required=True, type=_name, metavar="NAME", help=f"Apply one of these filters: {', '.join(NAMES)}")
    add("--save-path", required=True, type=place_of, metavar="F.npy", help="Write the subset's uids to this file")
    add("--metadata-dir", type=place_of, metavar="DIR", help="Read DataComp's .parquet and .npz files from this folder")
    add("--subsets", nargs="+", default=[], metavar="F.npy", help="Combine these subsets, for intersection and union")
    add("--json", action="store_true", help="Print the count as JSON")
    add("--num-gpus", help=argparse.SUPPRESS)
    add("--image-based-scale", help=argparse.SUPPRESS)
    add_workers(parser)

    add = parser.add_argument_group("Filtering by CLIP score").add_argument
    add("--arch", choices=("b32", "l14"), default="l14", help="Use the scores of this CLIP model (default: l14)")
    add("--threshold", type=number_in(-1, 1, float), metavar="X", help="Keep the samples that score at least X")
    add("--fraction", type=number_in(0, 1, float), metavar="X", help="Keep this top fraction of the samples")

    add = parser.add_argument_group("Image-based filtering").add_argument
    add("--centroids", metavar="FILE", help="Read the pool's cluster centroids from this .npy or .pt matrix")
    add("--targets", metavar="FILE", help="Keep the clusters that are nearest to these embeddings, such as ImageNet's")
    add("--batch-size", type=number_in(1), default=1024, metavar="N", help="Match N images at a time (default: 1024)")


def run(arguments: argparse.Namespace) -> None:
    if arguments.num_gpus:
        log.info("note: --num-gpus has no effect: the image-based filter uses one GPU, if there is one.")
    if arguments.image_based_scale:
        log.info("note: --image-based-scale has no effect: nothing is downloaded, and --centroids names the file.")

    from clipmill.curation.filters import FilterOptions, make_subset

    options = FilterOptions(**{field.name: getattr(arguments, field.name) for field in fields(FilterOptions)})
    count = make_subset(options)
    print(json.dumps({"samples": count}) if arguments.json else f"{count:,} uids in {arguments.save_path}")


def _name(text: str) -> str:
    if text == "text_based":
        raise InputError("--name text_based is DataComp's, but clipmill lacks the WordNet filter.")
    if text not in NAMES:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(NAMES)}")
    return text
