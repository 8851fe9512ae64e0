"""Running an sbatch script as far as the command that it launches. SLURM's programs are stand-ins."""

import os
import subprocess
import sys

PYTHON = sys.executable
_JOB = {"SLURM_JOB_ID": "5", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_CPUS_ON_NODE": "64"}


def program(path, source):
    path.write_text(f"#!/bin/bash\n{source}\n")
    path.chmod(0o755)
    return path


def noting_python(folder):
    """Prints its arguments in place of supervising a job."""
    return program(folder / "my python", rf'[[ $3 == supervise ]] || exec "{PYTHON}" "$@"; printf "%s\0" "$0" "$@"')


def launched_by(script, folder, gpus=4):
    """srun's words and then those of its task, on two nodes of eight GPUs. The first, n1, is reached as host1."""
    python = noting_python(folder)
    program(folder / "scontrol", "[[ $2 == hostnames ]] && echo n1 n2 | xargs -n1 || echo NodeName=n1 NodeAddr=host1")
    program(folder / "squeue", f"[[ $* == *tres-per-node* ]] && echo gres:gpu:{gpus} || echo N/A")
    job = _JOB | {"SLURM_GPUS_ON_NODE": "8", "CLIPMILL_PYTHON": str(python), "PATH": f"{folder}:{os.environ['PATH']}"}
    job["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    output = subprocess.check_output(["bash", "-c", script], env=job, cwd=folder)
    supervisor, *called = output.decode().split("\0")[:-1]
    assert supervisor == str(python)
    start = called.index(str(python))
    return called[:start], called[start + 1 :]
