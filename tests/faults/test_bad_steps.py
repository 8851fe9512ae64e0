import math
from functools import partial

import pytest
import torch

from clipmill.errors import InputError
from tests.support import sabotage
from tests.support.samples import TINY_RESNET, pair, pair_shards, tiny_model, write_tar


@pytest.mark.slow
def test_a_nan_on_one_rank_is_skipped_by_all_and_changes_nothing(runs, tmp_path):
    options = {"model": tiny_model(tmp_path, TINY_RESNET), "ranks": 2, "save_every_steps": 2, "keep_checkpoints": 0}
    for stop in (3, None):
        job = runs.finish(before=partial(sabotage.poison, {3, 5}, rank=stop is None), stop_after_step=stop, **options)
    before, after = (torch.load(runs.checkpoints() / f"step_{step}.pt") for step in (2, 3))
    for part in ("state_dict", "optimizer_state"):
        torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)
    assert [step for step, loss in runs.series().items() if loss is None] == [3, 5]
    assert "2 step(s) so far were skipped" in job.stderr
    for tensor in runs.latest()["state_dict"].values():
        assert tensor.isfinite().all()


@pytest.mark.parametrize(("max_steps", "in_a_row"), [(50, 10), (7, 3)], ids=["the limit", "the end of the run"])
def test_repeated_nans_stop_the_run_and_leave_the_good_checkpoints(runs, max_steps, in_a_row):
    options = {"max_steps": max_steps, "save_every_steps": 2, "keep_checkpoints": 2}
    job = runs.start(ranks=2, before=partial(sabotage.poison, range(5, 99), rank=1), **options)
    assert job.wait() == [1, 1]
    assert f"not finite in the last {in_a_row} step(s)" in job.stderr
    assert "Traceback" not in job.stderr
    assert runs.saved_steps() == [2, 4]


def test_non_finite_weights_are_never_saved(runs):
    job = runs.start(before=sabotage.corrupt_weights, max_steps=1)
    assert job.wait() == [1]
    assert "not finite, and were not saved" in job.stderr
    assert runs.saved_steps() == []


def test_a_save_that_does_not_fit_loses_no_checkpoint(runs):
    runs.train(stop_after_step=3, keep_checkpoints=1)
    job = runs.start(ranks=2, before=sabotage.limit_file_size, keep_checkpoints=1)
    assert job.wait() == [1, 1]
    assert "step_8.pt: File too large" in job.stderr
    assert "Traceback" not in job.stderr
    assert sorted(path.name for path in runs.checkpoints().iterdir()) == ["epoch_latest.pt", "step_3.pt"]
    assert runs.train().finished


def test_damaged_samples_are_logged_by_key_and_too_many_stop_the_run_after_a_save(runs, tmp_path):
    data = pair_shards(tmp_path / "data", 40, replace={n: {"jpg": b"<html>", "txt": b"x"} for n in range(0, 40, 4)})
    with pytest.raises(InputError, match=r"over --max-damaged-fraction 0\.05"):
        runs.train(train_data=data, max_steps=20)
    assert runs.saved_steps() == [max(runs.series())]
    assert runs.saved_steps()[0] < 10
    assert runs.train(train_data=data, max_steps=20, max_damaged_fraction=0.3).finished
    keys = [line["key"] for line in runs.lines(file="damaged.jsonl")]
    assert sorted(keys) == sorted([f"{n:05}" for n in range(0, 40, 4)] * 6)
    assert runs.lines()[-1]["damaged_samples"] == 60
    assert "replaced 00004 in" in (runs.output_dir / "run" / "out.log").read_text()


@pytest.mark.slow
def test_fewer_shards_than_ranks_and_empty_shards_train(runs, tmp_path):
    pair_shards(tmp_path / "data", 21, shard_size=20)
    write_tar(tmp_path / "data" / "empty.tar", [])
    job = runs.finish(ranks=4, workers=1, train_data=tmp_path / "data", max_steps=None, epochs=2.5)
    assert list(runs.series()) == [1, 2, 3, 4]
    assert "hold no samples" in job.stderr


def test_a_missing_shard_stops_every_rank_before_step_one(runs, shards):
    job = runs.start(ranks=2, train_data=shards / "{00000..00004}.tar")
    assert job.wait() == [2, 2]
    assert "00004.tar is missing" in job.stderr
    assert "Traceback" not in job.stderr
    assert runs.lines() == []


def test_a_long_warm_up_and_a_loss_at_chance_get_warnings(runs, tmp_path, logged):
    same = {"jpg": pair(0)[1]["jpg"], "txt": b"always the same"}
    runs.train(train_data=pair_shards(tmp_path, 12, replace=dict.fromkeys(range(12), same)), warmup=100, max_steps=24)
    assert runs.series()[24] == pytest.approx(math.log(12), rel=0.01)
    assert sum("is longer than the run" in line for line in logged) == 1
    assert sum("has stayed at chance" in line for line in logged) == 1
    logged.clear()
    runs.train("healthy", train_data=pair_shards(tmp_path / "other", 12), max_steps=24)
    assert not any("chance" in line or "longer" in line for line in logged)
