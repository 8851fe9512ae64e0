import argparse
import json
from pathlib import Path

from clipmill.api.inspect import INSPECT_OPTIONS, inspect, list_uids
from clipmill.cli.arguments import add_template_flag, add_workers, reading_options, values_of
from clipmill.config.flags import add_flag, add_flags
from clipmill.errors import InputError
from clipmill.options.optimization import DEFAULT_BATCH_SIZE
from clipmill.terminal import log, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA [options]"
    add = parser.add_argument
    add("data", metavar="DATA", help="The data to check: anything that `train --train-data` takes")
    add("--json", action="store_true", help="Print the report as JSON")
    add("--list", action="store_true", help="Print one JSON line for each sample instead, as training sees it")
    add(
        "--uids",
        action="store_true",
        help="Only print each sample's uid, key and origin as a JSON line, to make a caption table from. No image is "
        "decoded",
    )
    add("--max-samples", type=int, metavar="N", help="Decode only N random samples, and skip the checksums")
    add("--strict", action="store_true", help="Exit with code 2 if there is any problem")
    add(
        "--contact-sheet",
        type=Path,
        metavar="FILE.png",
        help="Write a grid of 32 random samples with their captions to this image file",
    )
    purpose = "Draw the contact sheet as a model with this input size sees it (default: 224)"
    add("--image-size", type=int, default=224, metavar="N", help=purpose)
    add_workers(parser)
    purpose = f"Estimate the false negatives in batches of this size (default: {DEFAULT_BATCH_SIZE})"
    add_flag(parser, "global_batch_size", purpose)
    add_template_flag(parser)
    add_flags(parser, *(name for name in INSPECT_OPTIONS if name != "global_batch_size"))


def run(arguments: argparse.Namespace) -> None:
    if arguments.uids:
        if arguments.list or arguments.strict or arguments.contact_sheet or arguments.max_samples:
            raise InputError(
                "--uids decodes no image, so it takes no --list, --strict, --contact-sheet or --max-samples."
            )
        for line in list_uids(arguments.data, reading_options(arguments)):
            print(json.dumps(line))
        return

    def print_sample(sample: object) -> None:
        print(json.dumps({name: getattr(sample, name) for name in ("key", "caption", "width", "height")}))

    own = values_of(arguments, "max_samples", "contact_sheet", "image_size", "num_workers")
    on_sample = print_sample if arguments.list else None
    result = inspect(arguments.data, on_sample=on_sample, **own, **reading_options(arguments))
    if not arguments.list:
        print(json.dumps(result.as_json()) if arguments.json else printable(str(result)))
    elif result.problems:
        log.warning(result.inspection.describe_problems())
    if arguments.strict:
        result.raise_for_problems()
