"""FSDP, and resuming."""

from functools import partial

import pytest
import torch

import clipmill
from tests.support import sabotage
from tests.support.gradients import Reference, assert_same_gradients, engine_gradients
from tests.support.jobs import JOBS
from tests.support.processes import on_ranks
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, TINY_VIT, tiny_model

pytestmark = pytest.mark.cuda


def test_fsdps_gradients_equal_open_clips(runs):
    common = runs.options | {"global_batch_size": 13, "siglip": True}
    replayed = {"accum_freq": 3, "kept_graphs": 1, "grad_checkpointing": True}
    variants = [{}, replayed, {"accum_freq": 2, "fast_towers": False}]
    expected = Reference(common).gradients()
    [results] = on_ranks(1, engine_gradients, [common | {"fsdp": True} | each for each in variants], "cuda", "nccl")
    for result in results:
        assert_same_gradients(result, expected, tolerance=3e-5)


def test_an_fsdp_run_resumes_with_the_same_bits_and_moves_to_ddp_and_back(runs, classes):
    options = {"precision": "amp", "deterministic": True, "accum_freq": 2, "grad_clip_norm": 1, "max_steps": 24}
    options |= {"ranks": 1, "zeroshot_data": classes, "save_every_steps": 5}
    runs.finish("unbroken", fsdp=True, **options)
    for stop in (15, None):
        runs.finish("broken", fsdp=True, stop_after_step=stop, **options)
    runs.assert_same_bits("broken", "unbroken")
    for stop, fsdp in ((12, True), (18, None), (None, True)):
        runs.finish("moved", fsdp=fsdp, stop_after_step=stop, **options)
    assert runs.series("moved") == pytest.approx(runs.series("unbroken"), rel=0.01)
    assert runs.series("moved", "skipped_steps")[24] < 12


@pytest.mark.parametrize(
    ("precision", "vision"), [("amp_bf16", TINY_VIT), ("amp", TINY_CONVNEXT), ("fp32", TINY_RESNET)]
)
def test_a_deterministic_run_resumes_with_the_same_bits(runs, tmp_path, classes, precision, vision):
    options = {
        "precision": precision,
        "deterministic": True,
        "accum_freq": 2,
        "workers": 2,
        "max_steps": 24,
        "ranks": 1,
    }
    options |= {"model": tiny_model(tmp_path, vision), "zeroshot_data": classes}
    runs.finish("unbroken", **options)
    runs.finish("broken", stop_after_step=15, **options)
    runs.finish("broken", **options)
    runs.assert_same_bits("broken", "unbroken")
    assert runs.lines("broken")[-2]["skipped_steps"] < 12
    assert runs.series("broken", "eval/zeroshot_top1") == runs.series("unbroken", "eval/zeroshot_top1")


def test_dense_features_with_resized_positions_resume_with_the_same_bits(runs, tmp_path, classes):
    runs.options |= JOBS["clipself"](tmp_path, classes) | {"unfreeze_blocks": -1, "deterministic": True}
    runs.train("unbroken")
    runs.train("broken", stop_after_step=3)
    runs.train("broken")
    runs.assert_same_bits("broken", "unbroken")


def test_phases_resume_with_the_same_bits(runs):
    phases = [{"max_steps": 3}, {"max_steps": 3, "force_image_size": 24, "global_batch_size": 9}]
    runs.options |= {"phases": phases, "max_steps": None, "ema_decay": 0.9, "deterministic": True}
    runs.train("unbroken")
    for stop in (3, 4, None):
        runs.train("broken", stop_after_step=stop)
    runs.assert_same_bits("broken", "unbroken")


def test_a_run_moves_between_gpu_and_cpu(runs):
    runs.train("gpu", deterministic=True)
    runs.train("moved", deterministic=True, stop_after_step=4)
    result = runs.train("moved", device="cpu")
    assert runs.series("moved") == pytest.approx(runs.series("gpu"), rel=1e-3)
    assert clipmill.load(result.folder, device="cuda").model.logit_scale.is_cuda


def test_a_non_finite_step_changes_nothing(runs, tmp_path):
    options = {"model": tiny_model(tmp_path, TINY_RESNET), "save_every_steps": 2, "stop_after_step": 3}
    runs.finish(before=partial(sabotage.poison, {3}), **options)
    before, after = (torch.load(runs.checkpoints() / f"step_{step}.pt") for step in (2, 3))
    for part in ("state_dict", "optimizer_state"):
        torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)
