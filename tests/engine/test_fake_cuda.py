"""Forward passes on fake CUDA tensors, which have no values but raise where two devices meet. No GPU is needed."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from clipmill.distributed import World
from clipmill.evaluation.encoder import Encoder
from clipmill.towers import fast_open_clip
from tests.equivalence.test_fast_paths import MODELS, model_named
from tests.support.gradients import assembled
from tests.support.jobs import JOBS
from tests.support.naflex import loader_of, tiny_naflex, tiny_siglip2

CPU, CUDA = World(torch.device("cpu")), World(torch.device("cuda", 0))


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Properties", (), {"total_memory": 2**36}))


def move(root, device):
    """In place of `Module.to`, which cannot swap fake tensors. Detached, since autograd would need a GPU."""
    for module in root.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: each.detach().to(device) for name, each in tensors.items() if each is not None})
    return root


def loss_on_fake_cuda(options):
    """The run is built on the CPU, and then moved as `build_run` moves it."""
    plan, parts, _ = assembled(options, CPU)
    [rows], method, objective = plan.micro_rows_at(0, 0), parts.method, parts.method.objective
    batch = loader_of(plan, parts, CPU).load((0, rows)).batch
    with (
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()),
        mock.patch.object(torch.nn.Module, "to", move),
        mock.patch.object(Encoder, "_towers", None),  # for class names. Packing their tokens would need values
    ):
        objective.to(CUDA.device)
        if method.set_up:
            method.set_up(parts.built.model, CUDA)
        batch = objective.prepare({name: tensor.to(CUDA.device) for name, tensor in batch.items()})
        features, sums = objective(batch)
        terms = [total / objective.counts(batch)[name] for name, total in sums.items()]
        if objective.has_joint_loss:
            terms.append(objective.joint_loss(features, rows))
        return torch.stack(terms).sum(), parts.summary


@pytest.mark.parametrize("job", JOBS)
def test_every_recipe(runs, tmp_path, classes, job):
    loss, _ = loss_on_fake_cuda(runs.options | JOBS[job](tmp_path, classes))
    assert loss.is_cuda


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_fast_path(runs, tmp_path, name):
    loss, summary = loss_on_fake_cuda(runs.options | {"model": model_named(name, tmp_path / "model")})
    assert [summary["image tower"], summary["text tower"]] == ["fast", "fast"]
    assert loss.is_cuda


@pytest.mark.slow
@pytest.mark.parametrize("write_model", [tiny_naflex, tiny_siglip2])
def test_naflex(runs, tmp_path, write_model):
    options = {"model": write_model(tmp_path), "use_naflex": True, "naflex_seq_lens": [15], "naflex_batch_divisor": 2}
    loss, summary = loss_on_fake_cuda(runs.options | options)
    assert summary["image tower"] == "fast"
    assert loss.is_cuda


def test_a_tensor_that_is_left_on_the_cpu_is_caught(runs, monkeypatch):
    mask_of = fast_open_clip.own_caption_mask
    monkeypatch.setattr(fast_open_clip, "own_caption_mask", lambda *given: mask_of(*given) + torch.zeros(1))
    with pytest.raises(RuntimeError, match=r"two (different )?devices"):
        loss_on_fake_cuda(runs.options)
