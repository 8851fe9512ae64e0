import gzip
import json
import time

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from clipmill.distributed import World
from clipmill.engine.grad_cache import GradCache
from clipmill.hooks import throughput
from clipmill.sources.tars import TarSource
from tests.support.gradients import assembled, first_batches
from tests.support.samples import TINY_RESNET, tiny_model

CPU = World(torch.device("cpu"))
ACTIVITIES = ("compute", "data", "communication", "saving", "evaluation")


def shares(runs):
    lines = [{name: line[f"time/{name}"] for name in ACTIVITIES} for line in runs.lines()]
    for line in lines:
        assert sum(line.values()) == pytest.approx(1)
        assert min(line.values()) >= 0
    return lines


def test_a_slow_loader_shows_in_the_shares_and_is_named_once(runs, monkeypatch, logged):
    read = TarSource.read
    monkeypatch.setattr(TarSource, "read", lambda *arguments: time.sleep(0.2) or read(*arguments))
    monkeypatch.setattr(throughput, "_STARVED_SECONDS", 0.3)
    runs.train(max_steps=6, save_every_steps=2)
    lines = shares(runs)
    assert max(line["data"] for line in lines) > 0.5
    assert lines[2]["saving"] > lines[1]["saving"]
    assert sum("Raise --workers (now 0" in line for line in logged) == 1
    assert any("FLOP/s" in line and " data " in line for line in logged)


def slow_backward_on_the_second_rank():
    forward = GradCache.forward

    def slow(self, *arguments):
        outputs = forward(self, *arguments)
        if torch.distributed.get_rank() == 1:
            outputs.features["images"].register_hook(lambda _: time.sleep(0.3))
        return outputs

    GradCache.forward = slow


def test_waiting_for_another_ranks_gradients_counts_as_communication(runs):
    runs.finish(ranks=2, max_steps=3, before=slow_backward_on_the_second_rank)
    assert 0.2 < shares(runs)[-1]["communication"] < 0.7  # one of two ranks waits


@pytest.mark.parametrize("tower", ["vit", "resnet", "locked"])
def test_the_arithmetic_is_what_torch_counts_in_a_real_backward_pass(runs, tmp_path, tower):
    options = {"vit": {}, "resnet": {"model": tiny_model(tmp_path, TINY_RESNET)}, "locked": {"lock_image": True}}[tower]
    plan, parts, loader = assembled(runs.options | options, CPU)
    [[batch]], grad_cache = first_batches(plan, loader, CPU), parts.update.grad_cache
    before = {name: tensor.clone() for name, tensor in parts.built.model.state_dict().items()}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        ours = grad_cache.count_flops(batch, 0)
        torch.testing.assert_close(parts.built.model.state_dict(), before, rtol=0, atol=0)
        with FlopCounterMode(display=False) as theirs:
            sum(feature.sum() for feature in parts.method.objective(batch).features.values()).backward()
    assert ours == theirs.get_total_flops() == grad_cache.count_flops(batch, 0)


@pytest.mark.slow
def test_a_profile_has_three_steps_and_changes_nothing(runs):
    runs.train("plain")
    folder = runs.train(profile=True).folder
    events = json.loads(gzip.decompress((folder / "profile.json.gz").read_bytes()))["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == 3
    runs.assert_same_bits("run", "plain")
