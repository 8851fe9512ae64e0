import itertools

import pytest
import torch
from open_clip_train.optim import wd_param_groups
from open_clip_train.scheduler import cosine_lr

from clipmill.distributed import World
from tests.support.gradients import (
    Reference,
    assembled,
    assert_same_gradients,
    engine_gradients,
    first_batches,
    relative_error,
)
from tests.support.processes import on_ranks
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, TINY_VIT, tiny_model

CPU = World(torch.device("cpu"))


@pytest.mark.parametrize("siglip", [False, True], ids=["clip", "siglip"])
@pytest.mark.parametrize("ranks", [None, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_gradients_equal_open_clips(runs, ranks, siglip):
    # 13 is split unevenly among the ranks, and again among their micro-batches.
    common = runs.options | {"global_batch_size": 13, "siglip": siglip, "kept_graphs": 1}
    cases = [common | {"accum_freq": n, "fast_towers": fast} for n, fast in itertools.product([1, 3], [True, False])]
    cases += [common | {"accum_freq": 2, "grad_checkpointing": True}, common | {"ddp_static_graph": True}]
    if ranks in (2, 3):
        sharded = common | {"fsdp": True, "fast_towers": siglip == (ranks == 2)}
        cases += [sharded, sharded | {"accum_freq": 2, "grad_checkpointing": True}]
    expected = Reference(common).gradients()
    for results in on_ranks(ranks, engine_gradients, cases):
        for options, result in zip(cases, results, strict=True):
            assert_same_gradients(result, expected)
            is_fast = [result[2][tower] == "fast" for tower in ("image tower", "text tower")]
            assert is_fast == [options.get("fast_towers", True)] * 2


@pytest.mark.parametrize("siglip", [False, True], ids=["clip", "siglip"])
def test_a_whole_run_follows_open_clips_optimizer_and_schedule(runs, siglip):
    options = {"siglip": siglip, "grad_clip_norm": 1.0, "eps": 1e-4, "beta2": 0.98, "lr": 1e-2, "accum_freq": 2}
    runs.train(**options)
    reference = Reference(runs.options | options)
    optimizer = torch.optim.AdamW(wd_param_groups(reference.model, 0.2), betas=(0.9, 0.98), eps=1e-4)
    schedule = cosine_lr(optimizer, 1e-2, 2, 8)
    for step, line in enumerate(runs.lines()):
        schedule(step)
        optimizer.zero_grad()
        loss = reference.loss(step)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.model.parameters(), 1.0)
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
    assert step == 7
    torch.testing.assert_close(runs.latest()["state_dict"], reference.model.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("vision", "options"),
    [
        (TINY_VIT, {"force_patch_dropout": 0.5}),
        (TINY_VIT, {"force_patch_dropout": 0.5, "fast_towers": False, "grad_checkpointing": True}),
        (TINY_CONVNEXT | {"timm_drop": 0.3}, {}),
    ],
    ids=["patch dropout", "stock towers", "dropout and drop path"],
)
def test_both_accumulation_passes_draw_the_same_masks(runs, tmp_path, vision, options):
    plan, parts, loader = assembled(
        runs.options | options | {"model": tiny_model(tmp_path, vision), "accum_freq": 3, "kept_graphs": 1}, CPU
    )
    [batches], features = first_batches(plan, loader, CPU), []
    parts.method.objective.register_forward_hook(lambda _, __, outputs: features.append(outputs.features["images"]))

    parts.update.grad_cache(batches, 0)
    first, second, _kept, first_again, second_again = features
    torch.testing.assert_close([first_again, second_again], [first, second], atol=1e-6, rtol=0)

    parts.update.grad_cache(batches, 1)
    assert not torch.allclose(features[5], first, atol=1e-3), "another step should draw other masks"


@pytest.mark.parametrize("options", [{}, {"kept_graphs": 1}, {"kept_graphs": 1, "siglip": True}])
def test_batch_norm_advances_once_for_each_micro_batch(runs, tmp_path, options):
    runs.train(model=tiny_model(tmp_path, TINY_RESNET), accum_freq=3, max_steps=2, **options)
    counters = {int(value) for name, value in runs.latest()["state_dict"].items() if "num_batches_tracked" in name}
    assert counters == {6}


def test_bfloat16_is_as_close_to_float32_as_the_stock_towers_are(runs):
    cases = [runs.options | {"precision": "amp_bf16", "fast_towers": fast} for fast in (True, False)]
    exact, fast, stock = (
        torch.cat([gradient.flatten() for gradient in result[1].values()])
        for result in [Reference(runs.options).gradients(), *engine_gradients(cases)]
    )
    assert 1e-4 < relative_error(fast, exact) < 2 * relative_error(stock, exact)
