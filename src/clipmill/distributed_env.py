"""Which rank this process is, according to the launcher that started it."""

import os
from typing import NamedTuple

# SLURM numbers the batch shell and salloc's shell as steps at the very top of the range.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class RankInfo(NamedTuple):
    rank: int
    size: int
    local_rank: int


def rank_from_env() -> RankInfo | None:
    """None for a process that runs alone. torchrun's variables win, because under srun it is the inner launcher."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return RankInfo(_number("RANK"), _number("WORLD_SIZE"), max(0, _number("LOCAL_RANK")))
    # A batch shell has SLURM_PROCID and SLURM_NTASKS too, and `srun --pty` gives a person one task's shell.
    is_task = 0 <= _number("SLURM_STEP_ID") < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ
    if is_task and (size := _number("SLURM_STEP_NUM_TASKS")) > 1:
        return RankInfo(_number("SLURM_PROCID"), size, max(0, _number("SLURM_LOCALID")))
    return None


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else -1
