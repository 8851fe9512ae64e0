"""How ranks meet, and what happens when one never comes, dies, hangs or is only slow."""

import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from clipmill.cluster.rendezvous import master_address
from clipmill.cluster.watchdog import Diagnosis, Heartbeat
from clipmill.distributed import join_world
from clipmill.distributed_env import rank_from_env
from clipmill.hooks.checkpoints import CheckpointHook
from clipmill.hooks.evaluation import EvaluationHook
from clipmill.terminal import is_first_process
from tests.support import sabotage
from tests.support.processes import Job
from tests.support.runs import command
from tools.s3_server import free_port

BATCH_SHELL = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "4"}
TASK = BATCH_SHELL | {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
TIMEOUT = 6


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BATCH_SHELL, None),
        (TASK, (3, 4, 1)),
        (TASK | {"RANK": "0", "WORLD_SIZE": "32", "LOCAL_RANK": "0"}, (0, 32, 0)),
        (TASK | {"SLURM_PROCID": "0", "RANK": "5", "WORLD_SIZE": "32", "LOCAL_RANK": "5"}, (5, 32, 5)),
        (TASK | {"SLURM_STEP_ID": "4294967290"}, None),
        (TASK | {"SLURM_PTY_PORT": "40000"}, None),
    ],
    ids=["batch shell", "srun", "torchrun's first", "torchrun's sixth", "salloc", "a person's shell"],
)
def test_torchruns_variables_win_and_a_shell_is_no_rank(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert rank_from_env() == expected
    assert is_first_process() == (expected is None or expected[0] == 0)


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("b,a", "b"), ("gpu[07-09,12],big1", "gpu07"), ("r[2,4]-n[10-11]x", "r2-n10x")]
)
def test_sruns_tasks_derive_one_address_and_other_steps_another(monkeypatch, nodes, first):
    def derived(**changes):
        for name, value in (TASK | {"SLURM_STEP_NODELIST": nodes} | changes).items():
            monkeypatch.setenv(name, value)
        return master_address()

    assert derived() == derived(SLURM_PROCID="0")
    assert derived()[0] == first
    assert len({derived(), derived(SLURM_STEP_ID="1"), derived(SLURM_JOB_ID="8")}) == 3
    assert derived(MASTER_ADDR="given", MASTER_PORT="1234") == ("given", 1234)


def only(*ranks):
    if int(os.environ["RANK"]) not in ranks:
        sys.exit(0)


@pytest.mark.parametrize(("present", "absent"), [((0,), "ranks 1, 2"), ((1, 2), "rank 0")])
def test_a_peer_that_never_comes_is_named_in_time(runs, present, absent):
    job = runs.start(ranks=3, before=partial(only, *present), rank_timeout=1)
    assert job.wait(60) == [int(rank in present) for rank in range(3)]
    assert re.search(rf"waited 1 s at 127.0.0.1:\d+, and {absent} never connected.*--rank-timeout", job.stderr)
    assert "Traceback" not in job.stderr


def test_half_of_a_launchers_variables_are_refused(runs, cli, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "MASTER_ADDR" in cli(*runs.words(), fails=2)


def join_twice():
    sums = []
    for _ in range(2):
        with join_world("cpu") as world:
            sums += world.sum_on_host([world.rank + 1])
    return sums


def test_ranks_can_meet_again():
    assert Job(join_twice, ranks=2).results() == [[3, 3], [3, 3]]


def strike(rank, fault):
    def act(step, _):
        if step == 3 and int(os.environ["RANK"]) == rank:
            if fault == "raises":
                raise ValueError("a bug")
            time.sleep(600) if fault == "sleeps" else os.kill(os.getpid(), fault)

    sabotage.before_steps(act)


@pytest.mark.parametrize(
    ("rank", "fault", "said"),
    [
        (2, signal.SIGKILL, "died"),
        (0, signal.SIGKILL, "died"),
        (1, "raises", "failed: a bug"),
        (1, "sleeps", f"made no progress for {TIMEOUT} s while computing step 3"),
        (2, signal.SIGSTOP, "sent no heartbeat"),
        (0, signal.SIGSTOP, "sent no heartbeat"),
    ],
)
@pytest.mark.slow
def test_a_rank_that_dies_or_hangs_ends_the_job_and_is_named(runs, rank, fault, said):
    job = runs.start(ranks=3, before=partial(strike, rank, fault), rank_timeout=TIMEOUT)
    others = [process for number, process in enumerate(job.processes) if number != rank]
    for process in others:
        process.join(90)
    assert [process.exitcode for process in others] == [1, 1], job.stderr
    verdicts = re.findall(r"The job ends because (.*)", job.stderr)
    assert len(verdicts) >= 2, job.stderr
    assert all(re.match(rf"rank {rank} \(on \S+\) {said}", v) for v in verdicts), job.stderr
    assert job.stderr.count("Traceback") == (fault == "raises")


def dawdle_in(hook, step, rank):
    after_step = hook.after_step

    def slow(self, state, *others):
        after_step(self, state, *others)
        if state.step == step and int(os.environ["RANK"]) == rank:
            time.sleep(1.5 * TIMEOUT)

    hook.after_step = slow


def dawdle():
    dawdle_in(CheckpointHook, step=4, rank=0)
    dawdle_in(EvaluationHook, step=8, rank=1)


@pytest.mark.slow
def test_a_slow_save_and_a_slow_last_evaluation_are_no_hang(runs, classes):
    job = runs.finish(ranks=2, before=dawdle, rank_timeout=TIMEOUT, save_every_steps=4, zeroshot_data=classes)
    assert runs.saved_steps() == [4, 8]
    assert "Waiting for rank 0" in job.stderr


def test_among_a_thousand_ranks_the_one_behind_is_found():
    def beats(count):
        return [Heartbeat(f"n{r // 8}", count, [9, 40 - (r == 777)], "computing step 3") for r in range(1024)]

    diagnosis = Diagnosis(timeout=100, interval=5)
    assert not any(diagnosis.verdict(beats(now), now) for now in range(0, 101, 5))
    assert "because rank 777 (on n97) made no progress" in diagnosis.verdict(beats(105), 105)


def die_once():
    """A rank of torchrun's."""
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sabotage.before_steps(lambda step, _: step == 6 and os.environ["RANK"] == "1" and os._exit(9))
    command(sys.argv[1:])


@pytest.mark.slow
def test_torchruns_restart_resumes_from_the_checkpoint(runs, request):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    rank = ["--no-python", sys.executable, "-c", "from tests.cluster.test_ranks import die_once; die_once()"]
    words = [sys.executable, *torchrun, *rank, *runs.words(save_every_steps=2)]
    ended = subprocess.run(words, cwd=request.config.rootpath, capture_output=True, text=True, timeout=280)
    assert ended.returncode == 0, ended.stderr
    assert ended.stderr.count("step 1/") == 1 < ended.stderr.count("step 5/"), ended.stderr
    runs.finish("unbroken", ranks=2)
    runs.assert_same_bits("run", "unbroken")
