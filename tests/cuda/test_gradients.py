"""Gradients of every fast path and recipe."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import clipmill
from tests.equivalence.test_fast_paths import ALONE, MODELS, PARTLY_FROZEN, assert_same, dense_gradients, model_named
from tests.support.gradients import Reference, assert_same_gradients, engine_gradients
from tests.support.jobs import JOBS
from tests.support.naflex import tiny_naflex, tiny_siglip2
from tests.support.processes import on_ranks

pytestmark = pytest.mark.cuda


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


@pytest.mark.parametrize("name", MODELS)
def test_a_fast_paths_gradients_equal_the_stock_models_on_the_cpu(runs, tmp_path, name):
    common = runs.options | {"model": model_named(name, tmp_path / "model"), "global_batch_size": 13, "siglip": False}
    frozen = common | PARTLY_FROZEN | {"accum_freq": 2, "kept_graphs": 1, "siglip": True}
    cases = [*(common | case for case in ALONE), frozen, common | {"precision": "amp_bf16"}]
    *in_float32, of_frozen, in_bfloat16 = engine_gradients(cases, "cuda")
    expected = dense_gradients(common | {"device": "cpu"})
    for result in in_float32:
        assert_same(result, expected, tolerance=1e-4)
    assert_same(of_frozen, dense_gradients(frozen | {"device": "cpu"}), tolerance=1e-4)
    # Only 16-bit numbers reach the flash attention kernels.
    ours, theirs = (torch.cat([each[1][key].flatten() for key in expected[1]]) for each in (in_bfloat16, expected))
    assert F.cosine_similarity(ours, theirs, dim=0) > 0.98


@pytest.mark.parametrize("job", JOBS)
def test_a_recipes_gradients_equal_those_of_the_plain_path(runs, tmp_path, classes, job):
    checks = {check.name: check for check in clipmill.doctor(runs.options | JOBS[job](tmp_path, classes)).checks}
    assert checks["update"].status == "ok", checks


@pytest.mark.parametrize("write_model", [tiny_naflex, tiny_siglip2])
def test_naflex_follows_the_cpu(runs, tmp_path, write_model):
    runs.options |= {"model": write_model(tmp_path), "use_naflex": True, "naflex_seq_lens": [8, 15]}
    runs.options |= {"naflex_batch_divisor": 2, "accum_freq": 2, "deterministic": True}
    runs.train("reference", device="cpu", fast_towers=False)
    runs.train("ours")
    assert runs.series("ours") == pytest.approx(runs.series("reference"), rel=5e-3)


@pytest.mark.parametrize("job", JOBS)
def test_every_recipe_follows_the_cpu_and_exports(runs, tmp_path, classes, job):
    runs.options |= JOBS[job](tmp_path, classes) | {"accum_freq": 2, "deterministic": True}
    runs.options |= {"val_data": runs.options["train_data"]} if job == "caption" else {"zeroshot_data": classes}
    runs.train("cpu", device="cpu")
    runs.train("gpu", export="native")
    assert runs.series("gpu") == pytest.approx(runs.series("cpu"), rel=5e-3)
    assert runs.train("low", precision="amp_bf16", deterministic=False).finished


@pytest.mark.parametrize("precision", ["amp_bf16", "amp"])
def test_low_precision_follows_float32(runs, precision):
    runs.train("exact", lr=0)
    runs.train("low", lr=0, precision=precision)
    assert runs.series("low") == pytest.approx(runs.series("exact"), rel=0.03)
