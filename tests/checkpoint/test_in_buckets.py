"""Run folders in a bucket, and mirrors of local ones."""

import json
import shutil
from functools import partial

import pytest
import torch

import clipmill
from clipmill.errors import ClipmillError, InputError
from tests.support import sabotage
from tests.support.proxy import Proxy
from tests.support.runs import flip_a_bit


def contents_of(bucket, prefix=""):
    return {key: bucket.get(prefix + key) for key in bucket.keys(prefix)}


@pytest.mark.parametrize("server", ["moto", pytest.param("minio", marks=pytest.mark.minio)])
def test_a_run_in_a_bucket_resumes_with_the_same_bits_and_is_pruned(runs, bucket, server):
    options = {"output_dir": bucket.url, "save_every_steps": 1, "keep_checkpoints": 2, "report_to": "tensorboard"}
    runs.train(stop_after_step=3, **options)
    result = runs.train(**options)
    assert (str(result.folder), str(result.checkpoint)) == (
        f"{bucket.url}/run",
        f"{result.folder}/checkpoints/step_8.pt",
    )
    assert bucket.keys("run/checkpoints/") == ["epoch_latest.pt", "step_7.pt", "step_8.pt"]
    assert len(bucket.keys("run/tensorboard/")) == 2
    assert not bucket.keys("run/.lock")
    log = (runs.download(bucket) / "out.log").read_text()
    assert "Stopped (--stop-after-step) at step 3" in log
    assert "Finished at step 8" in log
    runs.train("unbroken")
    runs.assert_same_bits("run", "unbroken")


def test_the_other_commands_read_a_run_in_a_bucket_and_write_nothing(runs, bucket, cli, classes):
    local = runs.train(save_every_steps=3).folder
    url, before = bucket.upload(local, "run"), contents_of(bucket)
    for place in (url, f"{url}/checkpoints/", f"{url}/checkpoints/step_8.pt", f"{url}/checkpoints/epoch_latest.pt"):
        torch.testing.assert_close(clipmill.load(place).model.state_dict(), runs.latest()["state_dict"], rtol=0, atol=0)
    for command, *flags in (["samples", "--step", 2], ["eval", "--data", classes, "--workers", 0, "--device", "cpu"]):
        assert cli(command, url, *flags, "--json") == cli(command, local, *flags, "--json") != []
    for name, done in (("run", 8), ("new", 0)):
        [plan] = cli(*runs.words(name, output_dir=bucket.url), "--dry-run", "--json")
        assert (plan["run_folder"], plan["completed_steps"]) == (f"{bucket.url}/{name}", done)
    runs.train("branch", resume=f"{url}/checkpoints/step_3.pt")
    torch.testing.assert_close(runs.latest("branch")["state_dict"], runs.latest()["state_dict"], rtol=0, atol=0)
    with pytest.raises(InputError, match="no checkpoint at s3://"):
        clipmill.load(f"{bucket.url}/nothing")
    assert contents_of(bucket) == before


def test_bare_weights_in_a_bucket_start_a_fine_tune(runs, bucket, tmp_path):
    runs.train("first", max_steps=1)
    torch.save(runs.latest("first")["state_dict"], tmp_path / "bare.pt")
    runs.train(resume=bucket.put("bare.pt", (tmp_path / "bare.pt").read_bytes()), lr=0, seed=5, max_steps=1)
    torch.testing.assert_close(runs.latest()["state_dict"], runs.latest("first")["state_dict"], rtol=0, atol=0)


def test_a_damaged_newest_checkpoint_in_a_bucket_is_set_aside(runs, bucket):
    options = {"output_dir": bucket.url, "save_every_steps": 4}
    runs.train(**options)
    damaged = flip_a_bit(bucket.get("run/checkpoints/step_8.pt"))
    bucket.put("run/checkpoints/step_8.pt", damaged)
    runs.train(**options)
    assert bucket.get("run/checkpoints/step_8.pt.set-aside-1") == damaged
    assert "step_8.pt is damaged (its checksum" in (runs.download(bucket) / "out.log").read_text()
    runs.train("unbroken")
    runs.assert_same_bits("run", "unbroken")


@pytest.mark.parametrize("status", [403, 404, 500])
@pytest.mark.parametrize("flag", ["output_dir", "remote_sync"])
def test_a_failed_listing_is_an_error_and_never_a_fresh_start(runs, bucket, monkeypatch, flag, status):
    bucket.put("run/metrics.jsonl", b'{"step": 1}\n')
    with Proxy(bucket.endpoint, interfere=lambda _, path: "checkpoints%2F" in path and status) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "0")
        with pytest.raises(ClipmillError, match=r"Cannot list s3://|checkpoints/ has failed"):
            runs.train(**{flag: bucket.url})
    assert contents_of(bucket) == {"run/metrics.jsonl": b'{"step": 1}\n'}
    assert not runs.lines()


@pytest.mark.slow
def test_each_node_downloads_a_checkpoint_once_and_leaves_nothing(runs, bucket, monkeypatch, tmp_path):
    runs.train(output_dir=bucket.url, stop_after_step=3)
    with Proxy(bucket.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        runs.finish(output_dir=bucket.url, ranks=3, before=partial(sabotage.live_on_nodes, tmp_path / "nodes", 2))
    read = sum(size for method, path, _, size in proxy.requests if method == "GET" and path.endswith("step_3.pt"))
    assert read / len(bucket.get("run/checkpoints/step_3.pt")) == pytest.approx(2, abs=0.01)
    assert not list(tmp_path.glob("nodes/*/clipmill-*"))


@pytest.mark.parametrize("local", ["gone", "behind", "damaged"])
@pytest.mark.slow
def test_a_mirrored_run_continues_from_its_mirror(runs, bucket, tmp_path, local):
    options = {"remote_sync": bucket.url, "save_every_steps": 1, "keep_checkpoints": 2}
    folder = runs.train(stop_after_step=2, **options).folder
    shutil.copytree(folder, tmp_path / "early", symlinks=True)
    runs.train(stop_after_step=5, **options)
    lines, newest = runs.lines(), runs.checkpoints() / "step_5.pt"
    if local == "damaged":
        newest.write_bytes(flip_a_bit(newest.read_bytes()))
    else:
        shutil.rmtree(folder)
    if local == "behind":
        shutil.copytree(tmp_path / "early", folder, symlinks=True)

    before = contents_of(bucket, "run/checkpoints/")
    with pytest.raises(InputError, match="--seed was 0"):
        runs.train(seed=1, **options)
    assert runs.train(stop_after_step=3, **options).step == 5
    assert contents_of(bucket, "run/checkpoints/") == before
    assert newest.read_bytes() == before["step_5.pt"]

    runs.train(**options)
    assert runs.lines()[:5] == lines
    assert runs.saved_steps() == [7, 8]
    assert bucket.keys("run/checkpoints/") == ["epoch_latest.pt", "step_7.pt", "step_8.pt"]
    for key, data in contents_of(bucket, "run/").items():
        assert (folder / key).read_bytes() == data, key
    runs.train("unbroken")
    runs.assert_same_bits("run", "unbroken")


def test_a_mirror_catches_up_with_a_finished_run_but_another_run_may_not_take_it(runs, tmp_path):
    mirror = tmp_path / "mirror"
    runs.train(max_steps=2)
    runs.train(max_steps=2, remote_sync=mirror)
    for name in ("checkpoints/epoch_latest.pt", "metrics.jsonl", "config.yaml", "out.log"):
        assert (mirror / "run" / name).read_bytes() == (runs.output_dir / "run" / name).read_bytes()
    runs.train(output_dir=tmp_path / "elsewhere", seed=1)
    with pytest.raises(InputError, match="holds another run"):
        runs.train(output_dir=tmp_path / "elsewhere", seed=1, remote_sync=mirror)
    with pytest.raises(InputError, match="into itself"):
        runs.train(remote_sync=runs.output_dir)


@pytest.mark.slow
def test_logs_reach_the_bucket_between_saves_and_after_an_error(runs, bucket):
    job = runs.start(output_dir=bucket.url, remote_sync_frequency=0.05, max_steps=10**6)
    job.wait_until(lambda: bucket.keys("run/metrics.jsonl") and b"\n" in bucket.get("run/metrics.jsonl"))
    assert json.loads(bucket.get("run/metrics.jsonl").splitlines()[0])["step"] == 1
    assert not bucket.keys("run/checkpoints/")
    job.kill()
    with pytest.raises(InputError):
        runs.train(output_dir=bucket.url, train_data="/nothing/here.tar")
    assert b"error: " in bucket.get("run/out.log")
