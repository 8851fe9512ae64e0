import argparse
import json
from pathlib import Path

from clipmill.config.flags import add_train_flags, typed_options
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve
from clipmill.demos import demo_for
from clipmill.errors import InputError
from clipmill.options.paths import absolute
from clipmill.options.yaml_files import read_options, shipped_config
from clipmill.storage.lock import exclusive_use
from clipmill.storage.urls import is_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--recipe R] [-o DIR] [options]"
    parser.epilog = "--recipe chooses the demo. The other flags of `clipmill train` work here too."
    parser.add_argument(
        "-o", dest="folder", metavar="DIR", help="the run folder (logs/demo, or logs/demo-R with --recipe R)"
    )
    parser.add_argument("--json", action="store_true", help="print the accuracies as JSON")
    add_train_flags(parser, hidden=True)


def run(arguments: argparse.Namespace) -> None:
    typed = merge_layers(("", typed_options(arguments)))
    named = arguments.folder or "logs/demo" + f"-{typed.recipe}" * (typed.recipe != "contrastive")
    if is_url(named):
        raise InputError(f"-o {named}: the demo draws its data in that folder. Give one on disk.")
    demo, folder = demo_for(typed.recipe), Path(absolute(named))
    data = folder / "data"
    own = read_options(shipped_config(demo.settings)) | demo.places(data)
    own |= {"output_dir": folder.parent, "name": folder.name}
    config = resolve(merge_layers(("demo", own), ("", typed.model_dump(exclude_unset=True))))
    with exclusive_use(data):
        demo.prepare(data, config)

    from clipmill.report.page import REPORT
    from clipmill.report.scores import PREFIX
    from clipmill.run.folder import RunFolder
    from clipmill.run.trainer import train

    result = train(config)
    key, lines = PREFIX + demo.metric, RunFolder.of(config).evaluations()
    accuracies = {line["step"]: line[key] for line in lines if key in line}
    if arguments.json:
        print(json.dumps({"folder": str(folder), "chance": demo.chance, demo.metric: accuracies}))
        return
    print(demo.headline + ("" if demo.chance is None else f" (chance is {demo.chance:.1%})") + ":")
    for step, accuracy in accuracies.items():
        print(f"  step {step:>5}  {accuracy:6.1%}  {'#' * round(40 * accuracy)}")
    for line in demo.examples(data, config) if result.checkpoint else ():
        print(line)
    print(f"Curves and pictures: {folder / REPORT}")
