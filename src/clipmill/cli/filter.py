import argparse
import json
from typing import get_args

from clipmill.cli.arguments import add_page_flags, add_workers
from clipmill.curation.options import DEFAULT_ARCH, DEFAULT_WORDNET, FILTER_NAMES, Arch, FilterOptions
from clipmill.terminal import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --metadata-dir DIR --name NAME --save-path F.npy [options]"
    add = parser.add_argument
    purpose = f"Apply one of these filters: {', '.join(FILTER_NAMES)}"
    add("--name", required=True, choices=FILTER_NAMES, metavar="NAME", help=purpose)
    add("--save-path", required=True, metavar="F.npy", help="Write the subset's uids to this file")
    add("--metadata-dir", metavar="DIR", help="A folder that `clipmill embed` wrote, or DataComp's metadata")
    add("--subsets", nargs="+", default=[], metavar="F.npy", help="Combine these subsets, for intersection and union")
    add("--json", action="store_true", help="Print the count as JSON")
    add("--num-gpus", help=argparse.SUPPRESS)
    add("--image-based-scale", help=argparse.SUPPRESS)
    add_workers(parser)

    add = parser.add_argument_group("Filtering by CLIP score").add_argument
    add("--arch", choices=get_args(Arch), default=DEFAULT_ARCH, help="Use this model's DataComp scores (default: l14)")
    add(
        "--score-column",
        metavar="NAME",
        help="Filter by this numeric column instead of the CLIP score, such as an aesthetic score",
    )
    add(
        "--lower-is-better",
        action="store_true",
        help="Keep the lowest values instead of the highest, as for a watermark score",
    )
    add("--threshold", type=float, metavar="X", help="Keep the samples that score at least X")
    add("--fraction", type=float, metavar="X", help="Keep this top fraction of the samples")
    add_page_flags(parser)

    add = parser.add_argument_group("Text-based filtering").add_argument
    add("--wordnet", metavar="DIR", help=f"The folder of WordNet 3.0's index.noun (default: {DEFAULT_WORDNET})")
    add("--synsets", metavar="FILE", help="Keep captions that name one of these WordNet ids (default: ImageNet-21k's)")

    add = parser.add_argument_group("Image-based filtering").add_argument
    add("--centroids", metavar="FILE", help="Read the pool's cluster centroids from this .npy or .pt matrix")
    add("--targets", metavar="FILE", help="Keep the clusters that are nearest to these embeddings, such as ImageNet's")
    add("--batch-size", type=int, default=1024, metavar="N", help="Match N images at a time (default: 1024)")


def run(arguments: argparse.Namespace) -> None:
    if arguments.num_gpus:
        log.info("note: --num-gpus has no effect: the image-based filter uses one GPU, if there is one.")
    if arguments.image_based_scale:
        log.info("note: --image-based-scale has no effect: nothing is downloaded, and --centroids names the file.")

    from clipmill.curation import filters

    count = filters.filter(**{name: getattr(arguments, name) for name in FilterOptions.model_fields})
    print(json.dumps({"samples": count}) if arguments.json else f"{count:,} uids in {arguments.save_path}")
