import argparse
import json

from clipmill.api.export import EXPORT_OPTIONS, FORMATS, export, our_spelling
from clipmill.cli.arguments import add_allow_import, values_of
from clipmill.config.flags import add_flags, typed_options
from clipmill.registry import MODEL_KINDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --format FORMAT -o DIR [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="The model: a run folder, a checkpoint, or anything that `train --model` takes")
    add(
        "--format",
        required=True,
        choices=FORMATS,
        type=our_spelling,
        help="The library that will load the exported model",
    )
    add("-o", "--output-dir", required=True, metavar="DIR", help="The folder to write, on disk or in a bucket")
    add(
        "--alpha",
        type=float,
        metavar="A",
        help="Export a WiSE-FT interpolation between the run's starting weights (0) and its trained weights (1)",
    )
    add("--best", action="store_true", help="Export the checkpoint that --best-metric kept, not the run's newest")
    add("--ema", action="store_true", help="Export the EMA weights, which a run keeps with --ema-decay")
    add("--overwrite", action="store_true", help="Replace the files of an earlier export")
    add("--json", action="store_true", help="Print the result as JSON")
    add_flags(parser, *EXPORT_OPTIONS)
    add_allow_import(parser)


def run(arguments: argparse.Namespace) -> None:
    own = values_of(arguments, "format", "alpha", "best", "ema", "overwrite", "allow_import")
    result = export(arguments.model, arguments.output_dir, **own, **typed_options(arguments))
    reader = "clipmill" if result.format in MODEL_KINDS else result.format.replace("onnx", "onnxruntime")
    closeness = f"within {result.largest_difference:.0e} of" if result.largest_difference else "equal to"
    line = f"{result.folder}: {reader} loads it, and its embeddings are {closeness} the model's"
    if result.step is not None:
        line += f". It holds step {result.step:,}"
    print(json.dumps(vars(result), default=str) if arguments.json else line)
