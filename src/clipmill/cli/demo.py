import argparse
import json
from pathlib import Path

from clipmill.config.flags import add_train_flags, typed_options
from clipmill.config.layers import merge_layers
from clipmill.errors import InputError
from clipmill.options.paths import absolute
from clipmill.registry import DEFAULT_RECIPE
from clipmill.storage.urls import is_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--recipe R] [-o DIR] [options]"
    parser.epilog = "--recipe chooses the demo. The other flags of `clipmill train` work here too."
    parser.add_argument(
        "-o", dest="folder", metavar="DIR", help="The run folder (default: logs/demo, or logs/demo-R with --recipe R)"
    )
    parser.add_argument("--json", action="store_true", help="Print the accuracies as JSON")
    add_train_flags(parser, hidden=True)


def run(arguments: argparse.Namespace) -> None:
    typed = merge_layers(("", typed_options(arguments)))
    named = arguments.folder or ("logs/demo" if typed.recipe == DEFAULT_RECIPE else f"logs/demo-{typed.recipe}")
    if is_url(named):
        raise InputError(f"-o {named}: the demo generates its data in that folder. Give one on disk.")
    folder = Path(absolute(named))

    from clipmill.report.page import REPORT
    from clipmill.run.demo_run import run_demo

    demo, accuracies, examples = run_demo(typed, folder)
    if arguments.json:
        print(json.dumps({"folder": str(folder), "chance": demo.chance, demo.metric: accuracies}))
        return
    print(demo.headline + ("" if demo.chance is None else f" (chance is {demo.chance:.1%})") + ":")
    for step, accuracy in accuracies.items():
        print(f"  step {step:>5}  {accuracy:6.1%}  {'#' * round(40 * accuracy)}")
    for line in examples:
        print(line)
    print(f"Report with curves and example images: {folder / REPORT}")
