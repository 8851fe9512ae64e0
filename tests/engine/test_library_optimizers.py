import copy

import pytest
import timm.optim
import torch
from open_clip_train.optim import OptimizerCfg
from open_clip_train.optim import create_optimizer as create_theirs

from clipmill.distributed import World
from clipmill.engine.library_optimizers import check_optimizer
from clipmill.engine.optimizers import create_optimizer, decay_groups, step_unless, with_fallback
from clipmill.errors import InputError
from clipmill.options.optimization import OptimizerOptions


@pytest.mark.parametrize(
    ("opt", "settings"),
    [
        ("timm/lamb", {"opt_kwargs": {"trust_clip": True, "max_grad_norm": 3.0}}),
        ("timm/sgdw", {"momentum": 0.8}),
        ("timm/adan", {"opt_kwargs": {"betas": (0.9, 0.8, 0.95)}}),
        ("timm/adafactorbv", {}),
        ("timm/muon", {"fallback_list": ["1.*"]}),
        ("nadamw", {"beta1": 0.8, "beta2": 0.9, "eps": 1e-4}),
        ("adamw", {"beta1": 0.8, "beta2": 0.9, "eps": 1e-4, "opt_kwargs": {"amsgrad": True}}),
    ],
)
def test_updates_are_open_clips_through_scaling_skipping_and_resuming(opt, settings):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(20, 24), torch.nn.Linear(24, 18))
    theirs = copy.deepcopy(ours)
    reference = create_theirs(theirs, OptimizerCfg(opt, 0.01, 0.1, **settings))
    named = {key.replace("fallback", "opt_fallback"): value for key, value in settings.items()}
    options, state = OptimizerOptions(opt=opt, lr=0.01, wd=0.1, **named), {}
    for _ in range(5):
        groups = with_fallback(decay_groups(ours, 0.1), ours, options.opt_fallback_list)
        optimizer = create_optimizer(groups, options, World(torch.device("cpu")))
        optimizer.state.update(state)
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad, own.grad = torch.randn_like(other), torch.full_like(own, torch.nan)
        step_unless(optimizer, 0.01, skip=torch.tensor(True), divisor=None)
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.grad = 4 * other.grad
        step_unless(optimizer, 0.01, skip=torch.tensor(False), divisor=torch.tensor(4.0))
        reference.step()
        state = {p: {kind: each.clone() for kind, each in kinds.items()} for p, kinds in optimizer.state.items()}
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)


def is_taken(name, is_sharded=False):
    try:
        check_optimizer(OptimizerOptions(opt=f"timm/{name}"), is_sharded=is_sharded)
    except InputError:
        return False
    return True


def after_steps(name, rows):
    draws = torch.Generator().manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(40, 40, generator=draws)[rows])
    optimizer = timm.optim.create_optimizer_v2([weight], name, lr=0.1, weight_decay=0.1)
    for _ in range(3):
        weight.grad = torch.randn(40, 40, generator=draws)[rows]
        optimizer.step()
    return weight


@pytest.mark.slow
def test_nearly_all_of_timms_optimizers_are_taken_and_under_fsdp_only_those_that_suit_shards():
    names = timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*"])
    assert [name for name in names if not is_taken(name)] == ["adahessian", "kron", "kronc", "kronw"]
    for_shards = [name for name in names if is_taken(name, is_sharded=True)]
    assert {"lion", "sgd", "nadamw"} <= set(for_shards)
    for name in for_shards:
        torch.testing.assert_close(after_steps(name, slice(20)), after_steps(name, slice(40))[:20], msg=name)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"opt": "timm/lamp"}, "Did you mean lamb?"),
        ({"opt": "timm/adahessian"}, "second-order"),
        ({"opt": "lamb", "fsdp": True}, "wrong under --fsdp"),
        ({"opt": "timm/lion", "fsdp": True, "opt_kwargs": "caution=True"}, "wrong under --fsdp"),
        ({"opt": "timm/lamb", "opt_kwargs": "trust=1"}, "Check --opt-kwargs"),
        ({"opt": "timm/lamb", "beta1": 0.8}, "Give both"),
        ({"opt_kwargs": "weight_decay=0"}, "Pass --wd"),
    ],
)
def test_a_dry_run_refuses(runs, cli, options, expected):
    assert expected in cli(*runs.words(**options), "--dry-run", fails=2)


def test_a_run_with_lamb_resumes_with_the_same_bits(runs):
    options = {"opt": "timm/lamb", "opt_kwargs": ["trust_clip=True"], "grad_clip_norm": 0.5, "max_steps": 3}
    runs.train("whole", **options)
    runs.train(stop_after_step=2, **options)
    runs.train(**options)
    runs.assert_same_bits("run", "whole")


@pytest.mark.slow
def test_an_optimizer_on_shards_resumes_and_equals_the_one_on_whole_tensors(runs):
    options = {"opt": "timm/adan", "eps": 1e-3, "max_steps": 4}
    runs.train("whole", **options)
    runs.finish(ranks=2, fsdp=True, stop_after_step=2, **options)
    runs.finish(ranks=2, fsdp=True, stop_after_step=3, **options)
    runs.train(**options)
    torch.testing.assert_close(runs.latest()["state_dict"], runs.latest("whole")["state_dict"], atol=1e-5, rtol=1e-4)
