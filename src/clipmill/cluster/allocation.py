"""What a batch script needs to know of its job. Run as a module, it prints the ranks per node and rank 0's address."""

import os
import re
import sys

from clipmill.cluster.supervisor import SlurmJob, call_slurm
from clipmill.errors import ClipmillError, InputError


def ranks_per_node(job: SlurmJob) -> int:
    """One for each GPU that was asked for. An exclusive job is given all of a node's, whatever it asked for."""
    if given := os.environ.get("CLIPMILL_RANKS_PER_NODE"):
        if not given.isdecimal() or int(given) < 1:
            raise InputError(f"CLIPMILL_RANKS_PER_NODE is {given!r}. Set it to a number of at least 1, or unset it.")
        return int(given)
    if per_node := _count_gpus(job.field("tres-per-node")):  # of --gpus-per-node and --gres
        return per_node
    nodes, tasks = int(os.environ["SLURM_JOB_NUM_NODES"]), int(job.field("NumTasks") or 1)
    total = _count_gpus(job.field("tres-per-job")) or tasks * _count_gpus(job.field("tres-per-task"))
    if total % nodes:
        raise InputError(f"{total} GPUs cannot be divided evenly among {nodes} nodes. Ask with --gpus-per-node.")
    return total // nodes or int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) or 1


def first_nodes_address() -> str:
    """The one at which SLURM reaches it. A node's name need not be a host name at all."""
    first, *others = call_slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    if not others:
        return "127.0.0.1"
    address = re.search(r"\bNodeAddr=(\S+)", call_slurm("scontrol", "show", "node", first))
    return address[1] if address else first


def _count_gpus(resources: str) -> int:
    """In a list such as `gres:gpu:4`, `gres/gpu:a100=4` or `gpu`, as SLURM's versions write it."""
    pattern = r"(?:gres[:/])?gpu(?::[^:=]+)??(?:[:=](\d+))?"
    return sum(int(match[1] or 1) for item in resources.split(",") if (match := re.fullmatch(pattern, item)))


if __name__ == "__main__":
    try:
        print(ranks_per_node(SlurmJob.current()), first_nodes_address())
    except ClipmillError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
