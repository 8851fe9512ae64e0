import argparse
import sys

from clipmill.api.supervise import supervise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- srun ..."
    add = parser.add_argument
    purpose = "Requeue the job after up to N failures in a row (default: 3)"
    add("--max-failures", type=int, default=3, metavar="N", help=purpose)
    purpose = "Requeue as soon as SLURM warns of the time limit, for a command that has no checkpoint to save"
    add("--requeue-when-warned", action="store_true", help=purpose)
    add("words", nargs="+", metavar="COMMAND", help="Run this command as the job")


def run(arguments: argparse.Namespace) -> None:
    sys.exit(supervise(**vars(arguments)))
