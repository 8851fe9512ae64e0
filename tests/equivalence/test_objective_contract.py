"""The engine on an objective that it has never heard of: a joint loss, a token loss, or both."""

import pytest
import torch
from torch import nn

from clipmill.contracts import Objective, Outputs
from clipmill.distributed import join_world
from clipmill.engine.batch_split import BatchSplit
from clipmill.engine.ddp import wrap_in_ddp
from clipmill.engine.fsdp import shard
from clipmill.engine.grad_cache import GradCache
from clipmill.options.execution import ExecutionOptions
from tests.support.gradients import whole
from tests.support.processes import on_ranks

BATCH = 11


class Toy(Objective):
    def __init__(self, has_joint_loss):
        super().__init__()
        torch.manual_seed(0)
        self.has_joint_loss = has_joint_loss
        self.body, self.head, self.never_used = (nn.Linear(4, 4).double() for _ in range(3))
        self.calls = 0

    def prepare(self, batch):
        return batch | {"target": batch["inputs"].sin()}

    def counts(self, batch):
        return {"tokens": batch["real"].sum(), "boxes": batch["real"].sum() * 0}

    def forward(self, batch):
        self.calls += 1
        hidden = self.body(batch["inputs"]).tanh()
        errors = (self.head(hidden) - batch["target"]).square()
        return Outputs(
            {"hidden": hidden.view(-1, 2, 2)}, {"tokens": (errors * batch["real"]).sum(), "boxes": errors[:0].sum()}
        )

    def sharding_units(self):
        return [self.body, self.head]

    def joint_loss(self, features, rows):
        hidden = features["hidden"].flatten(1)
        return (hidden[rows.start : rows.stop] @ hidden.T).logsumexp(1).sum() / len(hidden)


def rows_of(rows):
    draws = torch.Generator().manual_seed(1)
    whole = {
        "inputs": torch.randn(BATCH, 4, generator=draws).double(),
        "real": torch.rand(BATCH, 4, generator=draws) > 0.6,
    }
    whole["real"][:3] = False
    return {name: tensor[rows.start : rows.stop] for name, tensor in whole.items()}


def by_engine(has_joint_loss, micro_batches, sharded):
    with join_world("cpu") as world:
        toy, split = Toy(has_joint_loss), BatchSplit(BATCH, world.size, micro_batches)
        grad_cache = GradCache(toy, world, split, torch.float32, seed=0)
        batches = [rows_of(rows) for rows in split.micro_rows(world.rank)]
        if sharded:
            shard(toy, [], world, ExecutionOptions())
        else:
            wrap_in_ddp(grad_cache, world, batches, 0, static_graph=False)
        toy.calls = 0
        loss = grad_cache(batches, 0, loss_scale=torch.tensor(8.0))
        return loss, [whole(p.grad) / 8 for p in toy.parameters() if p.grad is not None], toy.calls


@pytest.mark.parametrize("has_joint_loss", [True, False])
@pytest.mark.parametrize(("ranks", "micro_batches", "sharded"), [(2, 1, False), (3, 3, False), (3, 2, True)])
def test_sums_counts_and_joint_loss_match_one_dense_pass(has_joint_loss, ranks, micro_batches, sharded):
    toy, batch = Toy(has_joint_loss), rows_of(range(BATCH))
    features, sums = toy(toy.prepare(batch))
    expected = sums["tokens"] / batch["real"].sum() + (toy.joint_loss(features, range(BATCH)) if has_joint_loss else 0)
    expected.backward()
    for loss, gradients, calls in on_ranks(ranks, by_engine, has_joint_loss, micro_batches, sharded):
        torch.testing.assert_close(loss, expected.detach(), rtol=1e-12, atol=0)
        torch.testing.assert_close(gradients, [p.grad for p in toy.parameters()][:4], rtol=1e-12, atol=1e-15)
        assert calls == (2 * micro_batches - 1 if has_joint_loss else micro_batches)


class Ragged(Objective):
    """Its features have a row for each real token, a row for each sample, and ids that float32 cannot tell apart."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(4, 4).double()

    def forward(self, batch):
        hidden = self.body(batch["inputs"]).tanh()
        ids = 2**24 + (batch["inputs"][:, 0] > 0).long()
        return Outputs({"tokens": hidden[batch["real"]], "samples": hidden, "ids": ids, "real": batch["real"]}, {})

    def joint_loss(self, features, rows):
        assert (features["ids"].dtype, features["real"].dtype) == (torch.int64, torch.bool)
        own, samples = slice(rows.start, rows.stop), features["samples"]
        is_same = features["ids"][own, None] == features["ids"]
        weighted = (features["tokens"] * torch.arange(len(features["tokens"]))).sum()  # so that their order counts
        return ((samples[own] @ samples.T) * is_same).sum() * weighted


def ragged_by_engine(micro_batches):
    with join_world("cpu") as world:
        objective, split = Ragged(), BatchSplit(BATCH, world.size, micro_batches)
        grad_cache = GradCache(objective, world, split, torch.float32, seed=0)
        batches = [rows_of(rows) for rows in split.micro_rows(world.rank)]
        if world.is_distributed:
            wrap_in_ddp(grad_cache, world, batches, 0, static_graph=False)
        return grad_cache(batches, 0), [p.grad for p in objective.parameters()]


@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 4), (2, 2), (4, 1)])
def test_features_may_be_large_integers_or_have_any_number_of_rows(ranks, micro_batches):
    """The first three samples have no token, so a micro-batch or a whole rank has no row of that feature."""
    objective = Ragged()
    expected = objective.joint_loss(objective(rows_of(range(BATCH))).features, range(BATCH))
    expected.backward()
    for loss, gradients in on_ranks(ranks, ragged_by_engine, micro_batches):
        torch.testing.assert_close(loss, expected.detach(), rtol=1e-12, atol=0)
        torch.testing.assert_close(gradients, [p.grad for p in objective.parameters()], rtol=1e-11, atol=1e-13)
