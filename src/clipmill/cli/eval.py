import argparse
import json
from functools import partial
from typing import get_args

from clipmill.cli.arguments import add_allow_import, number_in
from clipmill.config.flags import add_flags, typed_options
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import with_absolute_paths
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.options.base import RawOptions, changed_among, flag_of
from clipmill.options.common import READING_OPTIONS, ModelOptions, PrecisionName
from clipmill.options.paths import absolute, absolute_sources
from clipmill.registry import RECIPE_EVAL_OPTIONS, RECIPE_TASKS
from clipmill.report.scores import is_fraction
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import is_first_process, log, printable

_SETS = ("imagenet_val", "imagenet_v2", "val_data")
_MODEL_FLAGS = [name for name in ModelOptions.model_fields if name not in ("model", "pretrained_image")]
_READING_FLAGS = [*READING_OPTIONS, "caption_per_line", "max_damaged_fraction"]
_OTHER_FLAGS = ["batch_size", "workers", "device", "fast_towers", "deterministic", "cache_dir", "index_cache"]
_SUITE_FLAGS = ("train_output_dir", "use_model", "data_dir", "tasklist", "output_dir")
_LEADERBOARD_FLAGS = (
    *("submit", "track", "method_name", "author", "writeup", "email", "hf_username", "hf_repo_name"),
    *("dataset_size", "samples", "upload_checkpoint", "skip_hf", "skip_db", "skip_notification"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s MODEL --data DATA [options]\n       %(prog)s --train-output-dir RUN --data-dir DIR [options]"
    )
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="The model: a run folder, a checkpoint, or anything that `train --model` takes",
    )
    add(
        "--data",
        action="append",
        default=[],
        help="The dataset to evaluate on. Classes give zero-shot classification, and captions give retrieval. Repeat "
        "the flag for several datasets",
    )
    add(
        "--task",
        choices=["classification", "retrieval", *RECIPE_TASKS],
        help="The kind of evaluation to run on --data (default: detected from the data)",
    )
    add("--json", action="store_true", help="Print one JSON line for each dataset")
    add("--ema", action="store_true", help="Use the EMA weights, which a run keeps with --ema-decay")
    add(
        "--alpha",
        nargs="+",
        action="extend",
        default=[],
        type=number_in(0, 1, float),
        metavar="A",
        help="Evaluate each of these WiSE-FT interpolations between a run's starting weights (0) and its trained "
        "weights (1)",
    )
    add_flags(parser, "template", *_SETS, "val_num_samples", *_MODEL_FLAGS, *_READING_FLAGS, *_OTHER_FLAGS)
    add_flags(parser, "val_data_args", *RECIPE_EVAL_OPTIONS)
    precision = "Precision of the forward pass. Scores are always computed in float32 (default: fp32)"
    add("--precision", choices=get_args(PrecisionName), help=precision)
    add_allow_import(parser)
    add = parser.add_argument_group("DataComp's suite").add_argument
    add("--data-dir", metavar="DIR", help="The folder or bucket that DataComp's download_evalsets.py filled")
    add("--train-output-dir", metavar="RUN", help="The run folder to evaluate, in place of MODEL")
    add("--use-model", metavar="'ARCH PATH'", help="An open_clip name and its weights, in place of MODEL")
    add("--tasklist", metavar="FILE", help="A tasklist.yml with the tasks to run (default: DataComp's 40 tasks)")
    add(
        "--output-dir",
        metavar="DIR",
        help="Folder for eval_results.jsonl, on disk or in a bucket (default: the run folder)",
    )
    for name in _LEADERBOARD_FLAGS:
        add(flag_of(name), nargs="?", const=True, help=argparse.SUPPRESS)


def config_of(arguments: argparse.Namespace) -> TrainConfig:
    """Checks the flags, and reads no data."""
    for name in _LEADERBOARD_FLAGS:
        if getattr(arguments, name) is not None:
            raise InputError(f"{flag_of(name)} is for DataComp's leaderboard, which clipmill does not submit to.")
    options = typed_options(arguments) | {"precision": arguments.precision}
    config = with_absolute_paths(merge_layers(("", options | _model_options(arguments))))
    own_data = [name for name in _SETS if getattr(config, name)]
    if arguments.data:
        own_data.insert(0, "data")
    if suite_flags := [name for name in _SUITE_FLAGS if getattr(arguments, name)]:
        changes = changed_among(config, ("template", "val_num_samples", *RECIPE_EVAL_OPTIONS))
        if arguments.task:
            changes.append("task")
        if others := own_data + changes:
            raise InputError(f"{flag_of(suite_flags[0])} is for DataComp's suite, and {flag_of(others[0])} is not.")
        if not arguments.data_dir:
            raise InputError("Give --data-dir: the folder that DataComp's download_evalsets.py filled.")
    elif not own_data:
        raise InputError(
            "Give --data, --imagenet-val, --imagenet-v2 or --val-data; or --data-dir for DataComp's suite."
        )
    return config


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    output_dir = _output_dir(arguments) if arguments.data_dir else None

    from clipmill.run.evaluate import ChosenWeights, evaluate, evaluate_suite

    weights = ChosenWeights(arguments.ema, arguments.alpha, arguments.allow_import)
    show = partial(_show, as_json=arguments.json)
    if output_dir is None:
        evaluate(config, weights, list(map(absolute_sources, arguments.data)), arguments.task, show)
        return
    data_dir, say = place_of(absolute(arguments.data_dir)), log.info if arguments.json else _print
    show = partial(show, main_only=True)
    evaluate_suite(config, weights, arguments.tasklist, data_dir, output_dir, show, lambda mean: say(mean.describe()))


def _model_options(arguments: argparse.Namespace) -> dict[str, str]:
    if arguments.model and (arguments.use_model or arguments.train_output_dir):
        raise InputError("Give MODEL, or else --train-output-dir or --use-model.")
    if arguments.use_model:
        words = arguments.use_model.split(maxsplit=1)
        if len(words) < 2:
            raise InputError("--use-model takes a name and its weights in one pair of quotes: 'ViT-B-32 weights.pt'.")
        return {"model": words[0], "pretrained": words[1].strip()}
    if not (arguments.model or arguments.train_output_dir):
        raise InputError("Give MODEL: a run folder, a checkpoint, or what `train --model` takes.")
    return {"model": arguments.model or absolute(arguments.train_output_dir)}


def _output_dir(arguments: argparse.Namespace) -> Place:
    given = arguments.train_output_dir or arguments.model
    folder = place_of(absolute(given)) if given else None
    is_run = folder is not None and (folder / "config.yaml").is_file()
    if folder and not is_run and not arguments.use_model and (folder / "info.pkl").is_file():
        raise InputError(
            f"{folder} has no config.yaml, and info.pkl is never loaded, since a pickle can run code. "
            f"Name the model: --use-model 'ARCH {folder / 'checkpoints' / 'epoch_latest.pt'}'."
        )
    if arguments.output_dir:
        return place_of(absolute(arguments.output_dir))
    if folder and (is_run or arguments.train_output_dir):
        return folder
    raise InputError("Give --output-dir for eval_results.jsonl: the model is not a run folder.")


def _show(line: RawOptions, *, as_json: bool, main_only: bool = False) -> None:
    if as_json:
        _print(json.dumps(line))
        return
    words = [printable(line["dataset"])] + ([f"alpha {line['alpha']:g}"] if "alpha" in line else [])
    if main_only:
        score = line["metrics"]["main_metric"]
        words.append("no main metric" if score is None else f"{score:.2%}")
    else:
        scores = {name: x for name, x in line["metrics"].items() if x is not None and name != "main_metric"}
        words += [f"{name} {x:.2%}" if is_fraction(name) else f"{name} {x:.4f}" for name, x in scores.items()]
    _print("  ".join(words))


def _print(text: str) -> None:
    if is_first_process():
        print(text, flush=True)
