import argparse
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from clipmill.cli import eval as evaluation
from clipmill.cli import module_of, parse_command, reshard, train
from clipmill.cluster import submission
from clipmill.cluster.submission import (
    as_doctor_script,
    asks_for_gpus,
    fill_in,
    read_script,
    seconds_of,
    shipped_script,
)
from clipmill.config.arguments import Names, PathName, public_function
from clipmill.errors import InputError, did_you_mean
from clipmill.options.values import Count
from clipmill.registry import RECIPE_COMMANDS

_FILL_A_STORE = ("embed", *(name for name, command in RECIPE_COMMANDS.items() if command.fills_a_store))
_SUBMITTABLE = ("train", "eval", "reshard", *_FILL_A_STORE, "doctor")
_WARNING_SECONDS = 300
_GPUS_PER_NODE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [options] -- {'|'.join(_SUBMITTABLE)} ..."
    add = parser.add_argument
    add("--nodes", type=int, metavar="N", help="Number of nodes (default: the script's, or 1)")
    add(
        "--gpus-per-node",
        type=int,
        metavar="G",
        help="Number of GPUs on each node, with one rank for each. 0 runs one CPU process on each node (default: the "
        f"script's, or {_GPUS_PER_NODE} to train or embed)",
    )
    add("--partition", metavar="NAME", help="The SLURM partition to run in")
    add("--account", metavar="NAME", help="The SLURM account to charge")
    add(
        "--time",
        metavar="LIMIT",
        help="SLURM time limit of the job, such as 4:00:00. It starts again when the job is requeued (default: the "
        "partition's)",
    )
    add("--job-name", metavar="NAME", help="Name of the job in the queue")
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="Pass any other option to sbatch in its long form, as in --sbatch=--qos=high. Repeat it for several",
    )
    add(
        "--warning-seconds",
        type=int,
        metavar="S",
        help="Save a checkpoint this many seconds before the time limit. It must cover one step and one save "
        f"(default: {_WARNING_SECONDS}, or a quarter of a short --time)",
    )
    add(
        "--max-failures",
        type=int,
        metavar="N",
        help="Requeue the job after up to this many failures in a row (default: 3)",
    )
    add(
        "--launcher",
        choices=("torchrun", "srun"),
        help="How the ranks are started: one torchrun on each node, or one srun task for each rank (default: torchrun)",
    )
    add("--script", type=Path, metavar="FILE", help="Use your edited copy of one of the sbatch scripts in slurm/")
    add("--dry-run", action="store_true", help="Print the filled-in script, and submit nothing")
    add("words", nargs="*", metavar="COMMAND", help="The command to run, with its options")


def run(arguments: argparse.Namespace) -> None:
    job = submit(**vars(arguments))
    print(job.script.rstrip("\n") if arguments.dry_run else job.job_id)


@dataclass(frozen=True)
class Submission:
    """A job for SLURM."""

    job_id: str | None  # None after a dry run
    script: str


@public_function()
def submit(
    words: str | Sequence[str | int | float | PathName],
    *,
    nodes: Annotated[int, Field(ge=1)] | None = None,
    gpus_per_node: Count | None = None,
    partition: str | None = None,
    account: str | None = None,
    time: str | None = None,
    job_name: str | None = None,
    sbatch: Names = (),
    warning_seconds: Annotated[int, Field(ge=1, le=65535)] | None = None,
    max_failures: Count | None = None,
    launcher: Literal["torchrun", "srun"] | None = None,
    script: PathName | None = None,
    dry_run: bool = False,
) -> Submission:
    """Check a long command's options, and send it to SLURM. The job is requeued until the command has finished.

    Args:
        words: The command line without `clipmill`, such as `["train", "--config", "job.yaml"]`, or that as one string.
        nodes: The number of nodes. By default the script's, or 1.
        gpus_per_node: The number of GPUs on each node, with one rank for each. 0 runs one CPU process on each node.
        partition: The SLURM partition to run in.
        account: The SLURM account to charge.
        time: The time limit of one launch, such as "4:00:00".
        job_name: The name of the job in the queue.
        sbatch: Other options of sbatch in their long form, such as "--qos=high".
        warning_seconds: Save a checkpoint this many seconds before the time limit.
        max_failures: Requeue the job after up to this many failures in a row. By default 3.
        launcher: How the ranks are started: one torchrun on each node, or one srun task for each rank.
        script: Your edited copy of one of the sbatch scripts in slurm/.
        dry_run: Return the filled-in script, and submit nothing.
    """
    return _submit(argparse.Namespace(**locals()))


def _submit(arguments: argparse.Namespace) -> Submission:
    given, own_script = arguments.words, Path(arguments.script) if arguments.script else None
    command, *words = (shlex.split(given) if isinstance(given, str) else list(map(str, given))) or [""]
    if command not in _SUBMITTABLE:
        hint = did_you_mean(command, _SUBMITTABLE)
        names = ", ".join(_SUBMITTABLE)
        raise InputError(f"Give one of {names} after --, as in `clipmill submit --nodes 2 -- train ...`.{hint}")
    _check(command, parse_command(command, words), arguments.nodes or 1)

    variables = {
        "CLIPMILL_PYTHON": sys.executable,
        "CLIPMILL_LAUNCHER": arguments.launcher,
        "CLIPMILL_MAX_FAILURES": (arguments.max_failures or 0) if command == "doctor" else arguments.max_failures,
        "CLIPMILL_RANKS_PER_NODE": 1 if arguments.gpus_per_node == 0 else None,
        "CLIPMILL_COMMAND": command if command in _FILL_A_STORE else None,
    }
    if command == "doctor":
        template = as_doctor_script(own_script or shipped_script("train"))
    else:
        template = read_script(own_script or shipped_script("embed" if command in _FILL_A_STORE else command))
    options = _sbatch_options(arguments, command, template)
    script = fill_in(template, options, {name: str(v) for name, v in variables.items() if v is not None}, words)
    return Submission(None if arguments.dry_run else submission.submit(script, options), script)


def _check(command: str, arguments: argparse.Namespace, nodes: int) -> None:
    """A mistake should not wait in the queue. The data is left alone: a login node may not see it."""
    if command == "train":
        train.resolve_options(train.config_of(arguments))
    elif command == "doctor":
        if (config := train.config_of(arguments)).train_data:
            train.resolve_options(config)
    elif command == "eval":
        evaluation.check(arguments)
    elif command in _FILL_A_STORE:
        module_of(command).check(arguments)
        if arguments.overwrite:
            raise InputError("--overwrite would start again at every requeue. Delete the store, and leave it out.")
    else:
        reshard.options_of(arguments)
        if nodes > 1 and (arguments.part or arguments.merge or arguments.overwrite):
            raise InputError("Several nodes divide the work and merge it. Leave out --part, --merge and --overwrite.")


def _sbatch_options(arguments: argparse.Namespace, command: str, template: str) -> list[str]:
    gpus = arguments.gpus_per_node
    if gpus is None and not asks_for_gpus(template, arguments.sbatch):
        gpus = {"eval": 1, "reshard": 0}.get(command, _GPUS_PER_NODE)
    values = {
        "nodes": arguments.nodes,
        "gpus-per-node": gpus or None,
        "partition": arguments.partition,
        "account": arguments.account,
        "time": arguments.time,
        "job-name": arguments.job_name,
        "signal": _warning(arguments.warning_seconds, arguments.time),
    }
    return [*(f"--{name}={value}" for name, value in values.items() if value is not None), *arguments.sbatch]


def _warning(seconds: int | None, time: str | None) -> str | None:
    limit = seconds_of(time) if time else None
    if limit and seconds and seconds >= limit:
        raise InputError(
            f"--warning-seconds {seconds} leaves nothing of --time {time}. Lower it, or ask for more time."
        )
    if limit and not seconds and limit < 4 * _WARNING_SECONDS:
        seconds = max(1, limit // 4)
    return f"B:USR1@{seconds}" if seconds else None
