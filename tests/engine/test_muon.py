from unittest import mock

import pytest
import torch

from clipmill.distributed import World, join_world
from clipmill.engine import muon
from clipmill.engine.muon import MuonWithAdamW, orthogonalised
from clipmill.engine.optimizers import create_optimizer, step_unless
from clipmill.options.optimization import OptimizerOptions
from tests.support.processes import on_ranks


def test_matrices_move_as_under_torchs_muon_and_the_rest_as_under_its_adamw():
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in ((32, 16), (32, 16), (16, 40), (7,))]
    ours, theirs = ([torch.nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    groups = [{"params": ours[:3], "muon": True}, {"params": ours[3:], "muon": False}]
    optimizer = MuonWithAdamW(groups, weight_decay=0.2, fused=True)
    references = (
        torch.optim.Muon(theirs[:3], 0.1, weight_decay=0.02),
        torch.optim.AdamW(theirs[3:], 0.01, weight_decay=0.2),
    )
    for skips in (False, True, False, False):
        for own, their in zip(ours, theirs, strict=True):
            their.grad = torch.randn_like(own)
            own.grad = their.grad * (torch.nan if skips else 8)
        step_unless(optimizer, 0.01, skip=torch.tensor(skips), divisor=torch.tensor(8.0))
        for reference in () if skips else references:
            reference.step()
    for own, their, start in zip(ours, theirs, starts, strict=True):
        assert (own - their).norm() < 0.03 * (their - start).norm()  # torch's rounds are in bfloat16


def test_singular_values_end_near_one_and_a_zero_stays_zero():
    matrices = (
        torch.randn(2, 48, 16, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e-6, 0])[:, None, None]
    )
    values, zeros = torch.linalg.svdvals(orthogonalised(matrices))
    assert values.min() > 0.6
    assert values.max() < 1.25
    assert not zeros.any()


@pytest.mark.slow
def test_a_run_resumes_to_the_bit_and_moves_to_fsdp(runs, cli):
    runs.options |= {"fast": True, "max_steps": 6}
    runs.train("unbroken")
    assert {tuple(state) for state in runs.moments("unbroken").values()} > {("momentum",)}
    for name in ("run", "sharded"):
        runs.train(name, stop_after_step=2)
    assert "--opt was muon" in cli(*runs.words(opt="adamw"), fails=2)
    runs.train()
    runs.assert_same_bits("run", "unbroken")
    runs.finish("sharded", ranks=2, fsdp=True, stop_after_step=4)
    runs.train("sharded")
    assert runs.series("sharded") == pytest.approx(runs.series("unbroken"), rel=1e-3)


def counted_step(ranks_share, count):
    """One step on some matrices. Returns them, and how many this rank orthogonalised."""
    with join_world("cpu") as world, mock.patch.object(muon, "orthogonalised", wraps=orthogonalised) as spy:
        torch.manual_seed(0)
        matrices = [torch.nn.Parameter(torch.randn(16, 24)) for _ in range(count)]
        for matrix in matrices:
            matrix.grad = torch.randn(16, 24)
        groups = [{"params": matrices, "muon": True}]
        options = OptimizerOptions(opt="muon", beta2=0.9, eps=1e-8)
        optimizer = create_optimizer(groups, options, world if ranks_share else World(world.device))
        step_unless(optimizer, 0.1, skip=torch.tensor(False), divisor=None)
        return torch.stack(matrices).detach(), len(spy.call_args.args[0])


@pytest.mark.parametrize("shares", [[3, 2], [1, 0]])
def test_ranks_share_the_orthogonalization(shares):
    alone, _ = counted_step(False, sum(shares))
    results = on_ranks(2, counted_step, True, sum(shares))
    assert [count for _, count in results] == shares
    torch.testing.assert_close([matrices for matrices, _ in results], [alone] * 2)
