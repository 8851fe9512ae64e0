import argparse
import json
import os
import sys
import threading
from dataclasses import asdict
from typing import TYPE_CHECKING

from clipmill.api.doctor import doctor
from clipmill.cli import train
from clipmill.config.flags import add_train_flags
from clipmill.errors import ClipmillError
from clipmill.terminal import printable

if TYPE_CHECKING:
    from clipmill.run.doctor.results import DoctorResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [the options of train]"
    parser.epilog = (
        "Put `doctor` in place of `train` in a command, also under torchrun and `clipmill submit`. It checks the "
        "devices, the data, the loader's rate per core, /dev/shm, the limit of open files, the run folder, the "
        "collectives and their bandwidth, and one update against the plain path. It exits with 1 if a check fails. "
        "Each check may take 120 s and the update 1,200 s, or --rank-timeout if that is given."
    )
    parser.add_argument("--config", metavar="FILE", help="Read options from a YAML file. Flags override it")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON")
    add_train_flags(parser, hidden=True)


def run(arguments: argparse.Namespace) -> None:
    config = train.config_of(arguments)

    from clipmill.run.doctor.examiner import THREAD_NAME

    def show(result: "DoctorResult") -> None:
        facts = {"is_fit": result.is_fit, "checks": list(map(asdict, result.checks))}
        print(json.dumps(facts) if arguments.json else printable(result.describe()), flush=True)

    result = doctor(config, on_result=show)
    if result.is_fit:
        return
    message = f"These checks failed: {', '.join(check.name for check in result.checks if check.status == 'failed')}."
    if any(thread.name == THREAD_NAME for thread in threading.enumerate()):
        print(f"error: {message}", file=sys.stderr, flush=True)
        os._exit(ClipmillError.exit_code)  # Python's own exit would wait for a collective that hangs
    raise ClipmillError(message)
