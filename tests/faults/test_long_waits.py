"""A hang ends at `--rank-timeout`, and a request to stop does not wait for a bucket that is down."""

import os
import shutil
import signal
import threading
import time
from functools import partial

import pytest

from clipmill import interruption
from clipmill.checkpoint.store import CheckpointStore
from clipmill.cluster.mailbox import VARIABLE, Mailbox
from clipmill.cluster.watchdog import Diagnosis, Heartbeat
from clipmill.data.loader import StepLoader
from clipmill.distributed import join_world
from clipmill.engine.update import Update
from clipmill.evaluation import encoder
from clipmill.evaluation.embedding_columns import EmbeddingColumns
from clipmill.evaluation.zeroshot import ZeroShot
from clipmill.hooks.stop import StopHook
from clipmill.run import trainer
from clipmill.storage.service import Service, TransientError
from tests.support.processes import Job
from tests.support.proxy import Proxy
from tests.support.runs import command
from tests.support.samples import pair_shards

slow = partial(pytest.param, marks=pytest.mark.slow)
PATIENCE = 40


def hang_in(owner, method):
    setattr(owner, method, lambda *_: time.sleep(600))


@pytest.mark.parametrize(
    ("ranks", "owner", "method", "stage"),
    [
        (None, Update, "__call__", "computing step 1"),
        slow(None, ZeroShot, "_count_hits", "evaluating step 0"),
        slow(None, CheckpointStore, "make_latest", "saving a checkpoint"),
        slow(2, CheckpointStore, "make_latest", "saving a checkpoint"),
    ],
)
def test_a_hang_ends_the_job_and_is_named(runs, classes, ranks, owner, method, stage):
    options = {"max_steps": 2, "zeroshot_data": classes, "rank_timeout": 4 if ranks else 2}
    job = runs.start(ranks=ranks, before=partial(hang_in, owner, method), **options)
    assert set(job.wait(PATIENCE)) == {1}
    assert f"made no progress for {options['rank_timeout']} s while {stage}" in job.stderr


@pytest.mark.parametrize(
    ("name", "owner", "method", "stage"),
    [
        ("eval", ZeroShot, "_count_hits", "evaluating"),
        slow("embed", EmbeddingColumns, "compute", "computing embeddings"),
    ],
)
def test_a_hang_ends_other_commands_too(runs, classes, tmp_path, name, owner, method, stage):
    words = [name, runs.train(max_steps=1).folder, "--data", classes, "--workers=0", "--device=cpu", "--rank-timeout=2"]
    job = Job(command, words + ["-o", tmp_path / "store"] * (name == "embed"), partial(hang_in, owner, method))
    assert job.wait(PATIENCE) == [1]
    assert f"made no progress for 2 s while {stage}" in job.stderr


def test_progress_within_a_stage_or_a_suspension_is_no_hang():
    def verdict(now, progress):
        return diagnosis.verdict([Heartbeat("n", now, [1, 0], "evaluating step 5", progress=progress)], now)

    diagnosis = Diagnosis(timeout=100, interval=5)
    assert not any(verdict(now, progress=now // 90) for now in range(0, 500, 5))
    assert not any(verdict(now, progress=5) for now in range(5000, 5101, 5))
    assert "no progress" in verdict(5105, progress=5)


def shorten_the_grace():
    interruption.GRACE_SECONDS = 0.1


@pytest.mark.parametrize(
    ("ranks", "workers", "order", "outage", "request_by"),
    [
        slow(None, 0, "indexed", "silent", "signal"),
        slow(None, 0, "lanes", "refusing", "SLURM"),
        slow(None, 1, "lanes", "silent", "signal"),
        slow(2, 1, "indexed", "refusing", "signal"),
    ],
)
def test_a_stop_during_an_outage_saves_at_once(
    runs, bucket, tmp_path, monkeypatch, ranks, workers, order, outage, request_by
):
    pair_shards(tmp_path / "data", 48, shard_size=6)
    options = {"train_data": bucket.upload(tmp_path / "data", "data"), "data_order": order, "max_steps": 10**6}
    options |= {"shard_cache": tmp_path / "cache"}
    is_down, was_asked, is_over = threading.Event(), threading.Event(), threading.Event()

    def interfere(*_):
        if is_down.is_set():
            was_asked.set()
            is_over.wait(600 if outage == "silent" else 0)
            return 503
        return None

    (tmp_path / "mail").mkdir()
    monkeypatch.setenv(VARIABLE, str(tmp_path / "mail"))
    with Proxy(bucket.endpoint, interfere=interfere) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        job = runs.start(ranks=ranks, workers=workers, before=shorten_the_grace, **options)
        try:
            job.wait_until(runs.lines)
            is_down.set()
            job.wait_until(lambda: shutil.rmtree(tmp_path / "cache", ignore_errors=True) or was_asked.is_set())
            while (steps := len(runs.lines())) != (time.sleep(0.5) or len(runs.lines())):
                pass  # until the batches that were ready are used up
            if request_by == "signal":
                job.signal_group(signal.SIGTERM, rank=-1)  # to one rank alone
            else:
                Mailbox.find().ask_to_stop()
            assert not any(job.wait(PATIENCE)), job.stderr
        finally:
            is_over.set()
    assert runs.saved_steps() == [max(runs.series())]
    assert max(runs.series()) >= steps
    assert "The same command continues" in job.stderr
    assert Mailbox.find().was_interrupted()


def meet_an_outage_and_a_signal(*_):
    def fail():
        raise TransientError("HTTP 503")

    os.kill(os.getpid(), signal.SIGTERM)
    Service().retry("s3://down", fail)


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(interruption, "GRACE_SECONDS", 0)
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "5")


@pytest.mark.usefixtures("_impatient")
def test_a_stop_during_an_evaluation_saves_and_the_next_launch_makes_it_up(runs, classes, monkeypatch):
    options, read = {"zeroshot_data": str(classes), "eval_every_steps": 2, "max_steps": 3}, encoder._Reader.load
    with monkeypatch.context() as patch:
        patch.setattr(
            encoder._Reader, "load", lambda *given: meet_an_outage_and_a_signal() if runs.series() else read(*given)
        )
        assert runs.train(**options).step == 2
    assert runs.saved_steps() == [2]
    runs.train(**options)
    assert list(runs.series(key="eval/zeroshot_top1")) == [0, 2, 3]


@pytest.mark.usefixtures("_impatient")
def test_a_stop_between_phases_does_not_wait_for_the_bucket(runs, monkeypatch):
    monkeypatch.setattr(trainer, "open_named", meet_an_outage_and_a_signal)
    result = runs.train(max_steps=None, phases=[{"max_steps": 2}, {"max_steps": 2}])
    assert result.checkpoint == runs.checkpoints() / "step_2.pt"
    assert not result.finished


def starve_rank_1_and_signal_rank_0():
    shorten_the_grace()
    load = StepLoader.load
    if os.environ["RANK"] == "1":
        hang_in(StepLoader, "load")
    else:
        StepLoader.load = lambda *given: os.kill(os.getpid(), signal.SIGTERM) or load(*given)


@pytest.mark.slow
def test_a_stop_reaches_a_rank_that_waits_for_its_first_batch(runs):
    job = runs.start(ranks=2, before=starve_rank_1_and_signal_rank_0)
    assert job.wait(PATIENCE) == [0, 0], job.stderr
    assert "at step 0 of 8" in job.stderr


def signal_a_rank_inside_a_collective():
    with join_world("cpu") as world, StopHook(None, None).catching_signals():
        world.gather(None)
        if world.is_main:  # as if it waited for a bucket
            deadline = time.monotonic() + 15
            while not interruption.stop_reason() and time.monotonic() < deadline:
                time.sleep(0.05)
        else:
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
        return world.gather(interruption.stop_reason())[0]


def test_a_signal_to_a_rank_that_waits_in_a_collective_reaches_the_others():
    assert Job(signal_a_rank_inside_a_collective, ranks=2).results() == ["another rank was told to stop"] * 2


def signal_a_forked_child():
    with StopHook(None, None).catching_signals():
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        os.waitpid(child, 0)
        time.sleep(0.6)
        return interruption.stop_reason()


def test_a_signal_to_a_forked_child_does_not_stop_its_parent():
    assert Job(signal_a_forked_child).results() == [None]
