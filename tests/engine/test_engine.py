import math
import sys

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from open_clip_train.optim import make_wd_exclude

from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.engine.grad_cache import GradCache
from clipmill.engine.loss_scaler import LossScaler
from clipmill.engine.muon import MuonWithAdamW, with_muon
from clipmill.engine.optimizers import decay_groups
from clipmill.engine.update import Update
from clipmill.errors import InputError
from clipmill.models.factory import build_model
from clipmill.options.execution import ExecutionOptions
from clipmill.options.model import ModelOptions
from clipmill.towers.dual_encoder import Towers
from tests.support.gradients import assembled, first_batches
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, TINY_TEXT, TINY_VIT, tiny_model

CPU = World(torch.device("cpu"))


@given(st.integers(1, 200), st.integers(1, 9), st.none() | st.integers(2, 50), st.integers(1, 4))
def test_a_batch_is_split_and_never_rounded(size, ranks, cap, at_least):
    assume(size >= ranks * at_least)
    split = BatchSplit.choose(size, ranks, cap, at_least)
    parts = [rows for rank in range(ranks) for rows in split.micro_rows(rank)]
    assert [row for rows in parts for row in rows] == list(range(size))
    assert len(parts) == ranks * split.micro_batches >= ranks * at_least
    for rows in parts:
        assert 0 < len(rows) <= (cap or size)


def test_a_batch_too_small_for_its_ranks_is_refused():
    assert BatchSplit.choose(4096, 6, None).rank_sizes == [683, 683, 683, 683, 682, 682]
    with pytest.raises(InputError, match="global batch size of 5 is too small for 3 rank"):
        BatchSplit.choose(5, 3, None, at_least=2)


@pytest.mark.parametrize(
    "vision", [TINY_VIT, TINY_RESNET, TINY_CONVNEXT, TINY_CONVNEXT | {"timm_model_name": "test_vit"}]
)
@pytest.mark.parametrize("custom_text", [False, True])
def test_decay_groups_are_open_clips(tmp_path, vision, custom_text):
    model = build_model(ModelOptions(model=tiny_model(tmp_path, vision), force_custom_text=custom_text)).model
    exempt, decayed = decay_groups(model, 0.2, ["*c_fc.weight"])
    is_exempt = make_wd_exclude(model, ["*c_fc.weight"])
    assert list(map(id, exempt["params"])) == [id(p) for name, p in model.named_parameters() if is_exempt(name, p)]
    assert (exempt["weight_decay"], decayed["weight_decay"]) == (0, 0.2)
    assert len(exempt["params"] + decayed["params"]) == len(list(model.parameters()))


def test_the_loss_scale_moves_as_grad_scalers_does():
    guard, scaler = LossScaler(scales_loss=True), torch.amp.GradScaler("cpu")
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], lr=0)
    for step in range(4100):
        gradient = torch.tensor([math.inf if step in (0, 1, 50) else 1.0])
        scaler.scale(torch.ones(1))
        weight.grad = gradient.clone()
        scaler.step(optimizer)
        scaler.update()
        guard.record(torch.tensor(1.0), gradient[0])
        assert guard.loss_scale == scaler.get_scale()
        assert guard.skipped_in_a_row == 0
    assert guard.skipped_steps == 3


def test_float16_takes_the_steps_of_float32_once_its_scale_has_settled(runs):
    options = {"lr_scheduler": "const", "lr": 0, "grad_clip_norm": 1, "accum_freq": 2, "max_steps": 14}
    runs.train("half", precision="amp", **options)
    runs.train("full", **options)
    half, full = runs.lines("half")[-1], runs.lines("full")[-1]
    assert half["loss_scale"] == 65536 / 2 ** half["skipped_steps"] > 1
    assert (half["loss"], half["grad_norm"]) == pytest.approx((full["loss"], full["grad_norm"]), rel=0.02)
    # Clipped to a norm of 1, so the scale must have been taken out before the update.
    moments = [state["exp_avg"] for state in runs.latest("half")["optimizer_state"].values()]
    assert 0.05 < torch.nn.utils.get_total_norm(moments) < 1


@pytest.mark.parametrize(("start", "end"), [(9.0, 100), (-3.0, 1)])
def test_the_logit_scale_is_clamped(runs, tmp_path, start, end):
    runs.train(model=tiny_model(tmp_path, init_logit_scale=start), max_steps=1)
    assert runs.latest()["state_dict"]["logit_scale"].exp() == pytest.approx(end)


@pytest.mark.parametrize(("siglip", "optimizer"), [(False, torch.optim.AdamW), (True, MuonWithAdamW)])
def test_a_whole_update_needs_no_value_from_the_device(runs, monkeypatch, siglip, optimizer):
    plan, parts, loader = assembled(runs.options | {"accum_freq": 2, "siglip": siglip}, CPU)
    meta = World(torch.device("meta"))
    batches = [{name: t.to("meta") for name, t in batch.items()} for batch in first_batches(plan, loader, CPU)[0]]
    objective = parts.method.objective.to("meta")
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    optimizer = optimizer(with_muon(decay_groups(objective, 0.1), objective.sharding_units()), fused=True)
    grad_cache, guard = GradCache(objective, meta, plan.split, torch.float32, 0), LossScaler(scales_loss=True)
    scalars = Update(grad_cache, optimizer, guard.to("meta"), meta, clip_norm=1)(batches, 0, 1e-3)
    for scalar in scalars.values():
        assert scalar.is_meta
    assert optimizer.state.keys() == set(objective.parameters())


@pytest.mark.slow
def test_compilation_settles_on_the_lengths_of_web_captions(tmp_path):
    built = build_model(ModelOptions(model=tiny_model(tmp_path, text=TINY_TEXT | {"context_length": 77})))
    towers, rows = Towers(built.model, built.preprocess, built.tokenizer, fast=True), set()
    torch._dynamo.reset()
    torch.manual_seed(0)
    towers.text.compile_blocks(ExecutionOptions(torchcompile_backend="eager"))
    for step in range(40):
        lengths = (torch.randn(64, 1) * 0.6 + 2.7).exp().clamp(3, 77)  # a mean of 18, and a long tail
        batch = towers.text.collate(torch.randint(1, 999, (64, 77)).cumsum(1) // 2 * (torch.arange(77) < lengths))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            towers.encode_text(batch).sum().backward()
        rows.add(len(batch["tokens"]))
    assert len(rows) > 3


@pytest.mark.slow
def test_compiled_towers_give_the_same_run_and_stop_recompiling(runs):
    options = {"accum_freq": 2, "global_batch_size": 24, "grad_checkpointing": True, "max_steps": 12, "kept_graphs": 1}
    runs.train("eager", **options)
    torch._dynamo.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    runs.train("compiled", torchcompile=True, torchcompile_backend="aot_eager", **options)
    assert runs.series("compiled") == pytest.approx(runs.series("eager"), rel=1e-4)
    assert runs.latest("compiled")["state_dict"].keys() == runs.latest("eager")["state_dict"].keys()
    # Two towers, a last block and the others, with and without gradients.
    assert graphs["unique_graphs"] - before == 8
