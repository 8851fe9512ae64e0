import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import clipmill
from clipmill.distributed import join_world
from clipmill.losses.clip import clip_loss
from clipmill.losses.siglip import siglip_loss
from tests.support import sabotage
from tests.support.gradients import Reference, assembled, assert_same_gradients, engine_gradients
from tests.support.jobs import JOBS
from tests.support.processes import on_ranks
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, TINY_TEXT, TINY_VIT, tiny_model

pytestmark = pytest.mark.cuda


@pytest.fixture
def runs(runs, tmp_path):
    # Heads wide enough for the fused attention kernels that real models get.
    model = tiny_model(tmp_path / "wider", TINY_VIT, TINY_TEXT | {"width": 32, "context_length": 77})
    runs.options |= {"device": "cuda", "model": model}
    return runs


@pytest.mark.parametrize("siglip", [False, True], ids=["clip", "siglip"])
@pytest.mark.parametrize(("ranks", "backend"), [(1, "nccl"), (2, "gloo")], ids=["nccl", "two ranks on one GPU"])
def test_gradients_equal_open_clips(runs, ranks, backend, siglip):
    common = runs.options | {"global_batch_size": 13, "siglip": siglip}
    cases = [common | {"accum_freq": n, "fast_towers": fast} for n, fast in itertools.product([1, 3], [True, False])]
    cases.append(common | {"accum_freq": 3, "kept_graphs": 1})  # left alone, a tiny model is never replayed
    expected = Reference(common).gradients()
    for results in on_ranks(ranks, engine_gradients, cases, "cuda", backend):
        for result in results:
            assert_same_gradients(result, expected, tolerance=3e-5)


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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_under_nccl_train_as_one_does(runs):
    runs.finish("one", global_batch_size=13, deterministic=True)
    runs.finish("two", ranks=2, global_batch_size=13, accum_freq=2, deterministic=True)
    assert runs.series("two") == pytest.approx(runs.series("one"), rel=1e-3)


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


@pytest.mark.parametrize("precision", ["amp_bf16", "amp"])
def test_low_precision_follows_float32(runs, precision):
    runs.train("exact", lr=0)
    runs.train("low", lr=0, precision=precision)
    assert runs.series("low") == pytest.approx(runs.series("exact"), rel=0.03)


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


def test_a_non_finite_step_changes_nothing(runs, tmp_path):
    options = {"model": tiny_model(tmp_path, TINY_RESNET), "save_every_steps": 2, "stop_after_step": 3}
    runs.finish(before=partial(sabotage.poison, {3}), **options)
    before, after = (torch.load(runs.checkpoints() / f"step_{step}.pt") for step in (2, 3))
    for part in ("state_dict", "optimizer_state"):
        torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)


def test_synchronised_batch_norm_gives_two_ranks_the_statistics_of_one(runs, tmp_path):
    options = {"model": tiny_model(tmp_path, TINY_RESNET), "deterministic": True, "max_steps": 2, "lr": 0}
    shared_gpu = {"ranks": 2, "dist_backend": "gloo", "no_set_device_rank": True}
    runs.finish("one", **options)
    runs.finish("shared", use_bn_sync=True, **options, **shared_gpu)
    runs.finish("apart", **options, **shared_gpu)
    assert runs.series("shared") == pytest.approx(runs.series("one"), rel=1e-4)
    assert runs.series("apart") != pytest.approx(runs.series("one"), rel=1e-4)


def test_compiled_towers_train_as_eager_ones_do(runs):
    runs.finish("eager", accum_freq=2)
    runs.finish("compiled", accum_freq=2, torchcompile=True, ranks=1)
    assert runs.series("compiled") == pytest.approx(runs.series("eager"), rel=0.01)


def test_cached_features_are_written_in_the_background_and_change_no_loss(runs, tmp_path):
    runs.options |= {"unfreeze_blocks": 1, "lock_text": True, "views": 2, "max_steps": 24, "workers": 1}
    runs.train("plain", cache_features=False)
    runs.train("cached", feature_cache=tmp_path / "cache")
    assert runs.series("cached") == pytest.approx(runs.series("plain"), rel=5e-3)
    assert sum(path.stat().st_size for path in (tmp_path / "cache").glob("*/*")) > 100 * 17 * 32 * 4


def test_a_run_moves_between_gpu_and_cpu(runs):
    runs.train("gpu", deterministic=True)
    runs.train("moved", deterministic=True, stop_after_step=4)
    result = runs.train("moved", device="cpu")
    assert runs.series("moved") == pytest.approx(runs.series("gpu"), rel=1e-3)
    assert clipmill.load(result.folder, device="cuda").model.logit_scale.is_cuda


@pytest.mark.parametrize(("loss", "scalars"), [(clip_loss, [14.0]), (siglip_loss, [10.0, -10.0])])
def test_the_loss_of_16384_pairs_in_tiles_of_4096_adds_under_300_mib(loss, scalars):
    features = [F.normalize(torch.randn(16384, 512, device="cuda"), dim=-1).requires_grad_() for _ in range(2)]
    scalars = [torch.tensor(value, device="cuda") for value in scalars]
    loss(*(each[:64].detach().requires_grad_() for each in features), *scalars, tile=32).backward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss(*features, *scalars, tile=4096).backward()
    assert torch.cuda.max_memory_allocated() - before < 300 * 2**20


def peak_and_estimate(options):
    with join_world("cuda") as world:
        plan, parts, loader = assembled(options, world)
        with loader.stream(range(2), plan.split.micro_rows(0), 2, world.device) as data:
            for step, (micro_batches, _) in enumerate(data):
                parts.update(micro_batches, step, 1e-3)
        return torch.cuda.max_memory_allocated(), plan.memory.estimated, plan.split


@pytest.mark.parametrize(
    ("model", "gib", "recompute"), [("ViT-B-32", 12, False), ("ViT-L-14", 12, True), ("convnext_tiny", 10, False)]
)
def test_a_fitted_step_stays_within_its_estimate(runs, model, gib, recompute):
    options = {"model": model, "global_batch_size": 512, "precision": "amp_bf16", "fast_towers": False}
    [(peak, estimate, split)] = on_ranks(None, peak_and_estimate, runs.options | options | {"device_memory": gib})
    print(f"{model}: {peak / 2**30:.1f} GiB used, {estimate / 2**30:.1f} estimated, {split}")
    assert split.micro_batches > 1
    assert split.recompute == recompute
    assert 0.6 * estimate < peak < estimate < gib * 2**30


@pytest.mark.parametrize("more", [{}, {"siglip": True}, {"opt": "muon"}], ids=["clip", "sigmoid", "muon"])
def test_fast_towers_and_kept_graphs_stay_within_the_estimate(runs, more):
    options = {"model": "ViT-B-32", "global_batch_size": 512, "batch_size": 64, "precision": "amp_bf16"}
    [(peak, estimate, split)] = on_ranks(None, peak_and_estimate, runs.options | options | more | {"device_memory": 16})
    assert split.kept_graphs > 1
    assert peak < estimate < 16 * 2**30


@pytest.mark.parametrize("job", JOBS)
def test_every_recipe_follows_the_cpu_and_exports(runs, tmp_path, classes, job):
    runs.options |= JOBS[job](tmp_path, classes) | {"accum_freq": 2, "deterministic": True}
    runs.options |= {"val_data": runs.options["train_data"]} if job == "caption" else {"zeroshot_data": classes}
    runs.train("cpu", device="cpu")
    runs.train("gpu", export="native")
    assert runs.series("gpu") == pytest.approx(runs.series("cpu"), rel=5e-3)
    assert runs.train("low", precision="amp_bf16", deterministic=False).finished
