"""Compiling, waiting for the device, several ranks, caches and `embed`."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import clipmill
from clipmill.distributed import join_world
from tests.support.gradients import assembled
from tests.support.processes import on_ranks
from tests.support.samples import TINY_RESNET, tiny_model

pytestmark = pytest.mark.cuda


def test_compiled_towers_train_as_eager_ones_do(runs):
    runs.finish("eager", accum_freq=2)
    runs.finish("compiled", accum_freq=2, torchcompile=True, ranks=1)
    assert runs.series("compiled") == pytest.approx(runs.series("eager"), rel=0.01)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_under_nccl_train_as_one_does(runs):
    runs.finish("one", global_batch_size=13, deterministic=True)
    runs.finish("two", ranks=2, global_batch_size=13, accum_freq=2, deterministic=True)
    assert runs.series("two") == pytest.approx(runs.series("one"), rel=1e-3)


def steps_without_waiting(options):
    with join_world("cuda") as world:
        plan, parts, loader = assembled(options, world)
        with loader.stream(range(6), plan.split.micro_rows(0), 1, world.device) as data:
            for step in range(6):
                torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
                scalars = parts.update(next(data).micro_batches, step, 1e-3)
            torch.cuda.set_sync_debug_mode("default")
        return float(scalars["loss"])


@pytest.mark.parametrize(
    "options", [{"precision": "amp_bf16"}, {"precision": "amp", "siglip": True, "accum_freq": 2, "fast": True}]
)
def test_a_step_never_waits_for_the_gpu(runs, options):
    options = runs.options | options | {"grad_clip_norm": 1, "global_batch_size": 512}
    [loss] = on_ranks(1, steps_without_waiting, options)
    assert math.isfinite(loss)


def test_muon_follows_the_cpu_and_the_time_is_accounted_for(runs):
    runs.train("cpu", fast=True, device="cpu")
    runs.finish("gpu", fast=True, profile=True, ranks=1, save_every_steps=2)
    assert runs.series("gpu") == pytest.approx(runs.series("cpu"), rel=0.03)
    for activity in ("compute", "data", "communication", "saving"):
        assert 0 < max(runs.series("gpu", f"time/{activity}").values()) <= 1
    assert (runs.output_dir / "gpu/profile.json.gz").exists()


def test_synchronised_batch_norm_gives_two_ranks_the_statistics_of_one(runs, tmp_path):
    options = {"model": tiny_model(tmp_path, TINY_RESNET), "deterministic": True, "max_steps": 2, "lr": 0}
    shared_gpu = {"ranks": 2, "dist_backend": "gloo", "no_set_device_rank": True}
    runs.finish("one", **options)
    runs.finish("shared", use_bn_sync=True, **options, **shared_gpu)
    runs.finish("apart", **options, **shared_gpu)
    assert runs.series("shared") == pytest.approx(runs.series("one"), rel=1e-4)
    assert runs.series("apart") != pytest.approx(runs.series("one"), rel=1e-4)


def test_cached_features_are_written_in_the_background_and_change_no_loss(runs, tmp_path):
    runs.options |= {"unfreeze_blocks": 1, "lock_text": True, "views": 2, "max_steps": 24, "workers": 1}
    runs.train("plain", cache_features=False)
    runs.train("cached", feature_cache=tmp_path / "cache")
    assert runs.series("cached") == pytest.approx(runs.series("plain"), rel=5e-3)
    assert sum(path.stat().st_size for path in (tmp_path / "cache").glob("*/*")) > 100 * 17 * 32 * 4


def test_embed_follows_the_cpu(runs, shards, tmp_path):
    model, tables = runs.train().folder, []
    for name, device in (("ours", "cuda"), ("theirs", "cpu")):
        clipmill.embed(model, shards, tmp_path / name, device=device, workers=1)
        tables.append(pd.read_parquet(tmp_path / name))
    for column in ("image_embedding", "text_embedding"):
        np.testing.assert_allclose(*(np.stack(table[column]) for table in tables), atol=5e-3)
