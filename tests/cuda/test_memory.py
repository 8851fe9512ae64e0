"""Peak memory, against its estimate."""

import pytest
import torch
import torch.nn.functional as F

from clipmill.distributed import join_world
from clipmill.losses.clip import clip_loss
from clipmill.losses.siglip import siglip_loss
from tests.support.gradients import assembled
from tests.support.processes import on_ranks

pytestmark = pytest.mark.cuda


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


@pytest.mark.parametrize(("loss", "scalars"), [(clip_loss, [14.0]), (siglip_loss, [10.0, -10.0])])
def test_the_loss_of_16384_pairs_in_tiles_of_4096_adds_under_300_mib(loss, scalars):
    features = [F.normalize(torch.randn(16384, 512, device="cuda"), dim=-1).requires_grad_() for _ in range(2)]
    scalars = [torch.tensor(value, device="cuda") for value in scalars]
    loss(*(each[:64].detach().requires_grad_() for each in features), *scalars, tile=32).backward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss(*features, *scalars, tile=4096).backward()
    assert torch.cuda.max_memory_allocated() - before < 300 * 2**20
