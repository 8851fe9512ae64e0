import argparse
import json
from pathlib import Path

from clipmill.cli.arguments import add_reading_flags, add_workers, number_in, reading_config
from clipmill.config.flags import add_flag, add_flags
from clipmill.errors import InputError
from clipmill.options.common import CAPTION_TABLE_OPTIONS, DEFAULT_BATCH_SIZE, ReadOptions
from clipmill.terminal import log, printable, track

_AT_ONCE = 64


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
    add("--max-samples", type=number_in(1), metavar="N", help="Decode only N random samples, and skip the checksums")
    add("--strict", action="store_true", help="Exit with code 2 if there is any problem")
    add(
        "--contact-sheet",
        type=Path,
        metavar="FILE.png",
        help="Write a grid of 32 random samples with their captions to this image file",
    )
    purpose = "Draw the contact sheet as a model with this input size sees it (default: 224)"
    add("--image-size", type=number_in(1, 4096), default=224, metavar="N", help=purpose)
    add_workers(parser)
    purpose = f"Estimate the false negatives in batches of this size (default: {DEFAULT_BATCH_SIZE})"
    add_flag(parser, "global_batch_size", purpose)
    add_flags(parser, "group_key")
    add_reading_flags(
        parser, "caption_per_line", "json_text_key_probs", "subset", "blur_field", "aug_cfg", "seed", "index_cache"
    )
    add_flags(parser, *CAPTION_TABLE_OPTIONS)


def run(arguments: argparse.Namespace) -> None:
    config = reading_config(arguments, arguments.data)
    if arguments.uids:
        if arguments.list or arguments.strict or arguments.contact_sheet or arguments.max_samples:
            raise InputError(
                "--uids decodes no image, so it takes no --list, --strict, --contact-sheet or --max-samples."
            )
        _print_uids(config)
        return

    from clipmill.curation.contact_sheet import draw_contact_sheet
    from clipmill.curation.inspection import Inspection

    inspection = Inspection(config, arguments.num_workers, config.global_batch_size or DEFAULT_BATCH_SIZE)
    if arguments.contact_sheet:
        draw_contact_sheet(inspection, arguments.contact_sheet, arguments.image_size)
    for seen in inspection.samples(arguments.max_samples):
        if arguments.list:
            print(json.dumps({name: getattr(seen, name) for name in ("key", "caption", "width", "height")}))
    if arguments.max_samples is None:
        inspection.verify_checksums()
    if not arguments.list:
        print(json.dumps(inspection.report()) if arguments.json else printable(inspection.describe()))
    elif inspection.problems:
        log.warning(inspection.describe_problems())
    if arguments.strict and inspection.problems:
        raise InputError(f"{arguments.data} has {inspection.problem_counts.total():,} problem(s).")


def _print_uids(options: ReadOptions) -> None:
    """Of the samples without a caption too."""
    from clipmill.embeddings.source import open_source
    from clipmill.sources.records import Alone, UnusableRecord
    from clipmill.sources.uids import uid_of

    source, _ = open_source(options, Alone())
    numbers = range(len(source))
    records = (record for first in numbers[::_AT_ONCE] for record in source.read(numbers[first : first + _AT_ONCE]))
    for record in track(records, "reading samples", len(source)):
        if not isinstance(record, UnusableRecord):
            print(json.dumps({"uid": uid_of(record), "key": record.key, "origin": record.origin}))
