import pytest
import torch

from clipmill.distributed import World
from clipmill.engine.grad_cache import GradCache
from tests.support.gradients import assembled, assert_same_gradients
from tests.support.naflex import engine_gradients, library_gradients, loader_of, tiny_naflex
from tests.support.processes import on_ranks

CPU = World(torch.device("cpu"))
STEPS = (1, 2)  # 14 images of 15 patches, and 7 of 30 at the second patch size


def assert_same(ours, theirs):
    """A key's bias has no true gradient, so there the libraries have only rounding errors."""
    for step_of_ours, step_of_theirs in zip(ours, theirs, strict=True):
        kept = [{n: g for n, g in step[1].items() if "k_proj.bias" not in n} for step in (step_of_ours, step_of_theirs)]
        assert_same_gradients((step_of_ours[0], kept[0]), (step_of_theirs[0], kept[1]), tolerance=1e-4)


@pytest.mark.parametrize("ranks", [None, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
def test_gradients_equal_open_clips_and_transformers(runs, siglip2, ranks):
    models = [{"siglip": True}, {"naflex_patch_sizes": [4, 6]}, {"model": siglip2}]
    ways = [{"accum_freq": 2, "kept_graphs": 1}, {"fast_towers": False}]
    if ranks == 2:
        ways[1] = {"fsdp": True, "accum_freq": 2, "grad_checkpointing": True}
    cases = [runs.options | model | way for model in models for way in ways]
    expected = [library_gradients(runs.options | model, STEPS) for model in models]
    for results in on_ranks(ranks, engine_gradients, cases, STEPS) if ranks else [engine_gradients(cases, STEPS)]:
        for number, (route, steps) in enumerate(results):
            assert_same(steps, expected[number // len(ways)])
            assert (route == "fast") == cases[number].get("fast_towers", True)


@pytest.mark.parametrize(
    ("trunk", "route"),
    [
        ({"name": "naflexvit_base_patch16_gap", "pool": "avg", "proj": "linear"}, "fast"),
        ({"name": "naflexvit_base_patch16_map", "pos_embed_ar_preserving": True, "swiglu_mlp": True}, "fast"),
        ({"pos_embed": "factorized"}, "stock, because its positions are not one resized table"),
        (None, "fast"),
    ],
    ids=["registers and mean", "kept aspect", "factorized", "converted ViT"],
)
def test_other_towers_have_open_clips_gradients(runs, tmp_path, model, trunk, route):
    options = runs.options | {"model": tiny_naflex(tmp_path, **trunk) if trunk else model}
    [(taken, steps)] = engine_gradients([options], STEPS[:1])
    assert taken == route
    assert_same(steps, library_gradients(options, STEPS[:1]))


def test_stochastic_depth_takes_the_stock_tower_since_it_drops_whole_images(runs, tmp_path):
    _, parts, _ = assembled(runs.options | {"model": tiny_naflex(tmp_path, drop_path_rate=0.2)}, CPU)
    assert "stochastic depth" in parts.method.summary["image tower"]


def test_the_loss_scale_weights_a_step_by_its_batch_size(runs):
    cases = [runs.options | {"naflex_loss_scale": scale} for scale in ("none", "sqrt")]
    plain, scaled = (steps[0][1]["logit_scale"] for _, steps in engine_gradients(cases, STEPS[:1]))
    assert scaled / plain == pytest.approx((14 / ((7 + 14 + 26) / 3)) ** 0.5)


def test_siglip2s_residual_stream_stays_in_float32_under_autocast(runs, siglip2):
    plan, parts, _ = assembled(runs.options | {"model": siglip2}, CPU)
    batch = loader_of(plan, parts, CPU).load((0, range(2))).batch
    with torch.autocast("cpu", torch.bfloat16):
        assert parts.method.objective.towers.image.last_states(batch).dtype == torch.float32


def test_a_step_reads_nothing_back_from_the_device(runs):
    """On the meta device, any look at a value raises."""
    plan, parts, _ = assembled(runs.options, CPU)
    batch = loader_of(plan, parts, CPU).load((0, range(plan.batch_size_at(0)))).batch
    objective = parts.method.objective.to("meta")
    grad_cache = GradCache(objective, World(torch.device("meta")), plan.split, torch.float32, 0, plan.naflex)
    assert grad_cache([{name: tensor.to("meta") for name, tensor in batch.items()}], 0).is_meta


@pytest.mark.slow
def test_compiled_blocks_serve_all_shapes(runs):
    options = runs.options | {"torchcompile": True, "torchcompile_backend": "eager", "lock_text": True}
    plan, parts, _ = assembled(options, CPU)
    loader, tower = loader_of(plan, parts, CPU), parts.method.objective.towers.image
    first, *others = (loader.load((step, range(plan.batch_size_at(step)))).batch for step in range(5))
    tower.encode(first)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled = [tower.encode(batch) for batch in others]
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(compiled, [tower.encode(batch) for batch in others])
