import argparse
import json

from clipmill.cli.arguments import add_allow_import, number_in
from clipmill.config.flags import add_flags, typed_options
from clipmill.config.layers import merge_layers
from clipmill.options.common import ModelOptions
from clipmill.options.paths import absolute
from clipmill.registry import MODEL_KINDS
from clipmill.storage.urls import place_of

FORMATS = ("open_clip", "transformers", "sentence-transformers", *MODEL_KINDS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --format FORMAT -o DIR [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="The model: a run folder, a checkpoint, or anything that `train --model` takes")
    add("--format", required=True, choices=FORMATS, type=_spelled, help="The library that will load the exported model")
    add("-o", "--output-dir", required=True, metavar="DIR", help="The folder to write, on disk or in a bucket")
    add(
        "--alpha",
        type=number_in(0, 1, float),
        metavar="A",
        help="Export a WiSE-FT interpolation between the run's starting weights (0) and its trained weights (1)",
    )
    add("--best", action="store_true", help="Export the checkpoint that --best-metric kept, not the run's newest")
    add("--ema", action="store_true", help="Export the EMA weights, which a run keeps with --ema-decay")
    add("--overwrite", action="store_true", help="Replace the files of an earlier export")
    add("--json", action="store_true", help="Print the result as JSON")
    add_flags(parser, *(name for name in ModelOptions.model_fields if name.startswith(("force_", "image_", "keep_"))))
    add_flags(parser, "use_naflex", "naflex_seq_lens", "naflex_patch_sizes", "pretrained", "cache_dir")
    add_allow_import(parser)


def run(arguments: argparse.Namespace) -> None:
    config = merge_layers(("", typed_options(arguments) | {"model": arguments.model}))
    folder, library = place_of(absolute(arguments.output_dir)), arguments.format

    from clipmill.run.export_model import export_model

    error, step = export_model(
        config,
        library,
        folder,
        alpha=arguments.alpha,
        ema=arguments.ema,
        overwrite=arguments.overwrite,
        best=arguments.best,
        allowed=arguments.allow_import,
    )
    result = {"folder": str(folder), "format": library, "largest_difference": error, "step": step}
    reader = "clipmill" if library in MODEL_KINDS else library
    line = f"{folder}: {reader} loads it, with embeddings within {error:.0e}"
    if step is not None:
        line += f". It holds step {step:,}"
    print(json.dumps(result) if arguments.json else line)


def _spelled(text: str) -> str:
    return next((name for name in FORMATS if name.replace("_", "-") == text.replace("_", "-")), text)
