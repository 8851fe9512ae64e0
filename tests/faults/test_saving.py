"""Saves that are slow, fail or are killed, and two jobs that want one folder in a bucket."""

import json
import re
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from clipmill.checkpoint.store import CheckpointStore
from clipmill.engine.update import Update
from clipmill.errors import ClipmillError
from clipmill.evaluation.zeroshot import ZeroShot
from clipmill.hooks.health import HealthHook
from clipmill.liveness import note_progress
from tests.support import sabotage
from tests.support.proxy import Proxy

ENDLESS = {"max_steps": 10**6}


@pytest.fixture
def uploads(bucket, monkeypatch):
    """Calls `interfere(method, name)` before each write or delete under `checkpoints/`; it may give a status."""

    @contextmanager
    def watching(interfere):
        def on_request(method, path):
            name = re.search(r"/checkpoints/([^?]+)", path)
            return interfere(method, name[1]) if name and method in ("PUT", "DELETE") else None

        with Proxy(bucket.endpoint, interfere=on_request) as proxy, monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
            yield

    return watching


@pytest.mark.parametrize("fsdp", [False, True], ids=["file", "folder"])
def test_training_goes_on_during_a_save_which_keeps_the_state_of_its_step(runs, monkeypatch, fsdp):
    runs.train("stopped", stop_after_step=4, fsdp=fsdp)
    save, update, went_on = CheckpointStore.save, Update.__call__, threading.Event()

    def late_save(store, *arguments):
        assert went_on.wait(60)
        save(store, *arguments)

    monkeypatch.setattr(CheckpointStore, "save", late_save)
    monkeypatch.setattr(Update, "__call__", lambda *a: (a[2] == 7 and went_on.set(), update(*a))[1])
    runs.train(save_every_steps=4, fsdp=fsdp)
    head = runs.checkpoints() / "step_4.pt" / ("weights.pt" if fsdp else "")
    torch.testing.assert_close(torch.load(head)["state_dict"], runs.latest("stopped")["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(runs.moments(step=4), runs.moments("stopped"), rtol=0, atol=0)


def test_a_save_under_way_is_complete_before_an_error_is_raised(runs, monkeypatch):
    save = CheckpointStore.save
    monkeypatch.setattr(CheckpointStore, "save", lambda *arguments: (time.sleep(1), save(*arguments)))
    monkeypatch.setattr(HealthHook, "after_step", lambda _, state, *__: 1 / (state.step - 3))
    with pytest.raises(ZeroDivisionError):
        runs.train(save_every_steps=2)
    assert runs.saved_steps() == [2]


@pytest.mark.parametrize("flag", ["output_dir", "remote_sync"])
def test_metrics_precede_their_checkpoint_and_pruning_follows_its_successor(runs, bucket, uploads, flag):
    events = []

    def note(method, name):
        logged = json.loads(bucket.get("run/metrics.jsonl").splitlines()[-1])["step"]
        events.append((method, name, logged, bucket.keys("run/checkpoints/")))

    with uploads(note):
        runs.train(save_every_steps=4, keep_checkpoints=1, **{flag: bucket.url})
    assert [event[:2] for event in events[::2]] == [("PUT", "step_4.pt"), ("PUT", "step_8.pt"), ("DELETE", "step_4.pt")]
    assert events[0][2] >= 4
    assert events[2][2] == 8
    assert "step_8.pt" in events[4][3]


@pytest.mark.parametrize("refused", ["step_4.pt", "step_4.pt/__1_0.distcp", "step_4.pt/weights.pt"])
@pytest.mark.slow
def test_a_failed_upload_ends_every_rank_and_prunes_nothing(runs, bucket, uploads, refused):
    options = {"output_dir": bucket.url, "save_every_steps": 2, "keep_checkpoints": 1, **ENDLESS}
    with uploads(lambda _, name: name == refused and 403):
        job = runs.start(ranks=2, fsdp="/" in refused or None, **options)
        assert job.wait() == [1, 1]
    assert "Cannot save s3://" in job.stderr
    assert "step_4.pt: Access denied" in job.stderr
    assert "Traceback" not in job.stderr
    assert b"error: Cannot save" in bucket.get("run/out.log")
    assert runs.train(stop_after_step=1, **options).step == 2


@pytest.mark.slow
def test_a_full_disk_under_fsdp_loses_no_checkpoint(runs):
    runs.train(stop_after_step=3, keep_checkpoints=1)
    job = runs.start(ranks=2, fsdp=True, before=sabotage.limit_file_size, keep_checkpoints=1)
    assert job.wait() == [1, 1]
    assert "step_8.pt: File too large" in job.stderr
    assert "Traceback" not in job.stderr
    assert sorted(path.name for path in runs.checkpoints().iterdir()) == ["epoch_latest.pt", "step_3.pt"]


@pytest.mark.parametrize("during", ["step_8.pt", "epoch_latest.pt"])
@pytest.mark.slow
def test_a_job_killed_in_its_last_upload_is_completed_by_the_next(runs, bucket, uploads, during):
    options = {"output_dir": bucket.url, "keep_checkpoints": 1}
    runs.train(stop_after_step=3, **options)
    with uploads(lambda _, name: name == during and (job.signal_group(signal.SIGKILL) or 500)):
        job = runs.start(**options)
        assert job.wait() == [-signal.SIGKILL]
    assert bucket.get("run/checkpoints/epoch_latest.pt") == bucket.get("run/checkpoints/step_3.pt")
    assert bucket.keys("run/.lock")
    assert runs.train(**options).finished
    runs.download(bucket)
    runs.train("unbroken")
    runs.assert_same_bits("run", "unbroken")


@pytest.mark.slow
def test_a_second_job_in_a_bucket_is_refused_and_one_that_lost_its_lock_stops(runs, bucket):
    first = runs.start(output_dir=bucket.url, save_every_steps=50, **ENDLESS)
    first.wait_until(lambda: bucket.keys("run/checkpoints/"))
    with pytest.raises(ClipmillError, match=f"in use by another job .process {first.processes[0].pid} on"):
        runs.train(remote_sync=bucket.url)
    usurper = {"host": "elsewhere", "process": 1, "token": "theirs", "renewed": 0}
    while first.processes[0].is_alive():  # a renewal may cross one write
        bucket.put("run/.lock", json.dumps(usurper).encode())
        first.processes[0].join(0.5)
    assert first.wait() == [1]
    assert "(process 1 on elsewhere), so this one stops writing" in first.stderr


def plod(seconds):
    for _ in range(seconds):
        time.sleep(1)
        note_progress()


def dawdle(seconds):
    link, count = CheckpointStore.make_latest, ZeroShot._count_hits
    CheckpointStore.make_latest = lambda *arguments: (plod(seconds), link(*arguments))
    ZeroShot._count_hits = lambda z, *rest: (count(z, *rest), plod(seconds * z.world.is_main))[0]


@pytest.mark.slow
def test_a_slow_last_save_and_evaluation_leave_every_rank_exiting_cleanly(runs, bucket, classes):
    options = {"ranks": 2, "max_steps": 2, "zeroshot_data": classes, "before": partial(dawdle, 6)}
    options |= {"rank_timeout": 5}  # which both may outlast
    jobs = [runs.start("file", **options), runs.start("folder", fsdp=True, output_dir=bucket.url, **options)]
    assert [job.wait() for job in jobs] == [[0, 0], [0, 0]], [job.stderr for job in jobs]
    runs.download(bucket, "folder")
    for name in ("file", "folder"):
        assert runs.latest(name)["step"] == max(runs.series(name, "eval/zeroshot_top1")) == 2
