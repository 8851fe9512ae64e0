import argparse
import json

from clipmill.api.demo import demo
from clipmill.config.flags import add_train_flags, typed_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--recipe R] [-o DIR] [options]"
    parser.epilog = "--recipe chooses the demo. The other flags of `clipmill train` work here too."
    parser.add_argument(
        "-o", dest="folder", metavar="DIR", help="The run folder (default: logs/demo, or logs/demo-R with --recipe R)"
    )
    parser.add_argument("--json", action="store_true", help="Print the accuracies as JSON")
    add_train_flags(parser, hidden=True)


def run(arguments: argparse.Namespace) -> None:
    result = demo(arguments.folder, **typed_options(arguments))

    from clipmill.report.page import REPORT

    if arguments.json:
        print(json.dumps({"folder": str(result.folder), "chance": result.chance, result.metric: result.scores}))
        return
    print(result.headline + ("" if result.chance is None else f" (chance is {result.chance:.1%})") + ":")
    for step, accuracy in result.scores.items():
        print(f"  step {step:>5}  {accuracy:6.1%}  {'#' * round(40 * accuracy)}")
    for line in result.examples:
        print(line)
    print(f"Report with curves and example images: {result.folder / REPORT}")
