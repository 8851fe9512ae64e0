"""Every check of `clipmill doctor` passes on a sound machine, and fails on one that has its fault."""

import json
import os
import resource
import shutil
import socket
import tempfile
import threading
from types import SimpleNamespace

import pytest
import torch

import clipmill
from clipmill.distributed import World
from clipmill.engine import update
from clipmill.losses import clip
from clipmill.run.doctor import checkup, examiner, machine
from clipmill.run.doctor.results import Finding
from clipmill.run.doctor.trial import Trial
from clipmill.storage.lock import exclusive_use
from tests.support.jobs import JOBS
from tests.support.processes import Job, on_ranks
from tests.support.runs import command
from tests.support.samples import pair_shards

NAMES = ["devices", "data", "loader", "shared memory", "open files", "run folder", "collectives", "update"]


def examine(options):
    checks = {check.name: check for check in clipmill.doctor(options).checks}
    assert list(checks) == NAMES
    return checks


def failures(checks):
    failed = {name: check for name, check in checks.items() if check.status == "failed"}
    assert all(check.cure for check in failed.values())
    return {name: check.finding for name, check in failed.items()}


def files_in(*folders):
    return {path: path.is_file() and path.read_bytes() for folder in folders for path in folder.rglob("*")}


@pytest.fixture
def no_trial(monkeypatch):
    """For the checks that need no model."""
    for name in ("check_loader", "check_update"):
        monkeypatch.setattr(Trial, name, lambda *_: Finding("skipped", ""))


def test_it_needs_no_flags(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [result] = cli("doctor", "--json")
    checks = {check["name"]: check for check in result["checks"]}
    assert result["is_fit"]
    assert checks["update"]["status"] == "ok"
    assert checks["loader"]["figures"]["samples_per_core_second"] > 0
    assert not files_in(tmp_path)


def test_it_leaves_nothing_behind_and_indexes_no_large_pool(runs, tmp_path, monkeypatch):
    runs.train(stop_after_step=1)
    data = pair_shards(tmp_path / "data", 60, shard_size=10)
    (data / "00003.tar").write_bytes(b"x" * 1024)  # which opening the whole pool would refuse
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = files_in(tmp_path)
    assert not failures(examine(runs.options | {"name": "run", "train_data": data, "fast": True}))
    assert files_in(tmp_path) == before


def test_it_shares_a_folder_with_a_job_that_holds_it(runs):
    with exclusive_use(runs.output_dir / "run"):
        job = Job(command, ["doctor", *runs.words()[1:]])
        assert job.wait() == [0], job.stderr
    assert [path.name for path in (runs.output_dir / "run").iterdir()] == [".lock"]


def test_it_reads_and_writes_a_bucket_and_cleans_up(runs, bucket, no_trial):
    checks = examine(runs.options | {"output_dir": bucket.url})
    assert checks["run folder"].status == "ok"
    assert not bucket.client.list_objects_v2(Bucket=bucket.name)["KeyCount"]


def test_failures_do_not_hide_each_other(runs, cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    faults = {"device": "cuda:99", "train_data": tmp_path / "absent", "output_dir": tmp_path / "file/runs"}
    monkeypatch.setattr(resource, "getrlimit", lambda _: (100, 100))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    checks = examine(runs.options | faults | {"workers": 2})
    failed = failures(checks)
    assert list(failed) == NAMES[:6]
    assert "needs GPU 99" in failed["devices"]
    assert "absent" in failed["data"]
    assert "1 MiB free" in failed["shared memory"]
    assert "100 files" in failed["open files"]
    assert "Not a directory" in failed["run folder"]
    assert checks["update"].status == "skipped"
    assert "These checks failed: devices, data" in cli("doctor", *runs.words(**faults)[1:], fails=1)


def test_wrong_options_are_refused_as_train_refuses_them(cli):
    assert "Did you mean --workers" in cli("doctor", "--wrokers", 2, fails=2)


def test_a_missing_shard_and_missing_evaluation_data_fail(runs, tmp_path, no_trial):
    data = pair_shards(tmp_path / "data", 30, shard_size=5)
    (data / "00005.tar").unlink()
    options = runs.options | {"train_data": f"{data}/{{00000..00005}}.tar"}
    assert "00005.tar" in failures(examine(options))["data"]
    assert examine(options | {"allow_damaged_shards": True})["data"].status == "warning"
    assert "nothing at" in failures(examine(runs.options | {"val_data": tmp_path / "absent"}))["data"]


def test_damaged_samples_fail_the_loader(runs, tmp_path):
    damaged = {number: {"jpg": b"\xff\xd8\xff", "txt": b"a dog"} for number in range(0, 30, 3)}
    failed = failures(examine(runs.options | {"train_data": pair_shards(tmp_path / "data", 30, replace=damaged)}))
    assert "unusable" in failed["loader"]


def test_too_few_cores_are_a_warning_and_a_full_disk_a_failure(runs, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(Trial, "check_update", lambda *_: Finding("skipped", ""))
    checks = examine(runs.options | {"workers": os.cpu_count() + 1})
    assert checks["loader"].status == "warning"
    assert "a checkpoint takes" in failures(checks)["run folder"]


def test_a_device_that_miscalculates_or_hides_fails(runs, no_trial, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    assert "torch sees none" in failures(examine(runs.options | {"device": "auto"}))["devices"]
    monkeypatch.setattr(machine, "_square", lambda matrix: matrix @ matrix.T)
    assert "matrix product" in failures(examine(runs.options))["devices"]


def test_ranks_that_share_a_gpu_fail_unless_they_use_gloo():
    identities = [machine.Identity("torch", gpu) for gpu in ("a", "b", "b")]
    assert [bool(machine.compare_devices(identities, rank, None)) for rank in range(3)] == [False, True, True]
    assert not machine.compare_devices(identities, 1, "gloo")


def test_a_check_that_hangs_fails_and_the_others_go_on(runs, no_trial, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(checkup, "check_data", lambda _: released.wait())
    try:
        assert failures(examine(runs.options | {"rank_timeout": 0.5})) == {"data": "no answer within 0.5 s"}
    finally:
        released.set()
        for thread in threading.enumerate():
            if thread.name == examiner.THREAD_NAME:
                thread.join()


def test_a_wrong_tiled_gradient_fails_the_update(runs, monkeypatch):
    pull_back = clip.pull_back
    monkeypatch.setattr(clip, "pull_back", lambda *given: [1.01 * each for each in pull_back(*given)])
    assert "differs from the plain path's by 1.0e-02" in failures(examine(runs.options))["update"]


def test_an_optimizer_that_does_nothing_fails_the_update(runs, monkeypatch):
    monkeypatch.setattr(update, "step_unless", lambda *_, **__: None)
    assert "left the weights" in failures(examine(runs.options))["update"]


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_every_recipe_passes(runs, tmp_path, classes, job):
    checks = examine(runs.options | JOBS[job](tmp_path, classes))
    assert not failures(checks)
    assert checks["update"].figures["gradient_error"] < 1e-4


def under_faults(options, folder):
    """On each of two ranks."""
    rank, results = int(os.environ["RANK"]), {}
    results["sound"], results["fsdp"] = examine(options), examine(options | {"fsdp": True, "siglip": True})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(update, "wrap_in_ddp", lambda *_, **__: None)
        results["no reduction"] = examine(options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trial, "check_loader", lambda *_: Finding("skipped", ""))
        patch.setattr(examiner, "socket", SimpleNamespace(gethostname=lambda: f"node{rank}"))
        patch.setattr(clipmill, "__version__", str(rank))
        add_up = World.sum
        patch.setattr(World, "sum", lambda world, tensor: add_up(world, tensor) + rank)
        (folder / str(rank)).mkdir()
        results["two nodes"] = examine(options | {"output_dir": folder / str(rank)})
        results["no device"] = examine(options | {"device": "cuda:99" if rank else "cpu"})
    return results


@pytest.mark.slow
def test_two_ranks(runs, tmp_path):
    first, second = on_ranks(2, under_faults, runs.options, tmp_path)
    assert first == second
    assert not failures(first["sound"])
    assert first["sound"]["collectives"].figures["bus_gb_per_second"] > 0
    assert first["fsdp"]["update"].status == "ok"
    assert list(failures(first["no reduction"])) == ["update"]
    failed = failures(first["two nodes"])
    assert failed["devices"].startswith("rank 1 (on node1): has clipmill 1")
    assert failed["run folder"].startswith("rank 1 (on node1): cannot read what rank 0 wrote")
    assert failed["collectives"] == "rank 1 (on node1): wrong result of all-reduce"
    assert "rank 1 (on node1): This process needs GPU 99" in failures(first["no device"])["devices"]


def fail_in_the_update():
    if os.environ["RANK"] == "1":
        update.wrap_in_ddp = lambda *_, **__: 1 / 0


@pytest.mark.slow
def test_a_rank_that_fails_between_collectives_does_not_hang_the_other(runs):
    job = Job(command, ["doctor", "--json", *runs.words()[1:]], fail_in_the_update, ranks=2)
    assert job.wait(60) == [1, 1]
    [check] = [check for check in json.loads(job.stdout)["checks"] if check["status"] == "failed"]
    assert check["finding"] == f"rank 1 (on {socket.gethostname()}): ZeroDivisionError: division by zero"


def with_an_absent_rank(options):
    os.environ["WORLD_SIZE"] = "2"
    Trial.check_loader = lambda *_: Finding("skipped", "")
    return examine(options | {"rank_timeout": 1})


def test_a_rank_that_never_comes_fails_only_the_collectives(runs):
    [checks] = on_ranks(1, with_an_absent_rank, runs.options)
    assert list(failures(checks)) == ["collectives"]
    assert "rank 1 never" in checks["collectives"].finding
