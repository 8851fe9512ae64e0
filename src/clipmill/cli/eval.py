import argparse
import json
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, get_args

from clipmill.api.eval import EVAL_OPTIONS, SUITE_ARGUMENTS, TASKS, Scores, eval_config, evaluate
from clipmill.cli.arguments import add_allow_import, values_of
from clipmill.config.arguments import checked_arguments
from clipmill.config.flags import add_flags, typed_options
from clipmill.errors import InputError
from clipmill.options.base import RawOptions, flag_of
from clipmill.options.execution import PrecisionName
from clipmill.scores import is_fraction
from clipmill.terminal import is_first_process, log, printable

if TYPE_CHECKING:
    from clipmill.evaluation.tasklist import Average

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
        choices=TASKS,
        help="The kind of evaluation to run on --data (default: detected from the data)",
    )
    add("--json", action="store_true", help="Print one JSON line for each dataset")
    add("--ema", action="store_true", help="Use the EMA weights, which a run keeps with --ema-decay")
    add(
        "--alpha",
        nargs="+",
        action="extend",
        default=[],
        type=float,
        metavar="A",
        help="Evaluate each of these WiSE-FT interpolations between a run's starting weights (0) and its trained "
        "weights (1)",
    )
    add_flags(parser, *EVAL_OPTIONS)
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


def check(arguments: argparse.Namespace) -> None:
    """Reads no data."""
    _refuse_leaderboard(arguments)
    checked_arguments(evaluate, {"alpha": arguments.alpha})
    suite = {name: value for name, value in values_of(arguments, *SUITE_ARGUMENTS).items() if value}
    eval_config(arguments.model, arguments.data, arguments.task, suite, _options(arguments))


def run(arguments: argparse.Namespace) -> None:
    _refuse_leaderboard(arguments)
    own = values_of(arguments, "task", "ema", "alpha", "allow_import", *SUITE_ARGUMENTS)
    show = partial(_show, as_json=arguments.json, main_only=bool(arguments.data_dir))
    evaluate(arguments.model, arguments.data, on_result=show, **own, **_options(arguments))


def _options(arguments: argparse.Namespace) -> RawOptions:
    return typed_options(arguments) | {"precision": arguments.precision}


def _refuse_leaderboard(arguments: argparse.Namespace) -> None:
    for name in _LEADERBOARD_FLAGS:
        if getattr(arguments, name) is not None:
            raise InputError(f"{flag_of(name)} is for DataComp's leaderboard, which clipmill does not submit to.")


def _show(result: "Scores | Average", *, as_json: bool, main_only: bool) -> None:
    if not isinstance(result, Scores):
        (log.info if as_json else _print)(result.describe())
        return
    if as_json:
        _print(json.dumps({name: x for name, x in asdict(result).items() if x is not None and x is not False}))
        return
    words = [printable(result.dataset)] + ([] if result.alpha is None else [f"alpha {result.alpha:g}"])
    if main_only:
        score = result.metrics["main_metric"]
        words.append("no main metric" if score is None else f"{score:.2%}")
    else:
        scores = {name: x for name, x in result.metrics.items() if x is not None and name != "main_metric"}
        words += [f"{name} {x:.2%}" if is_fraction(name) else f"{name} {x:.4f}" for name, x in scores.items()]
    _print("  ".join(words))


def _print(text: str) -> None:
    if is_first_process():
        print(text, flush=True)
