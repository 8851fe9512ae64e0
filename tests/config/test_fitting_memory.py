import pytest
import torch

from clipmill.distributed import World
from clipmill.models.factory import build_model
from clipmill.models.footprint import measure_footprint
from clipmill.options.model import ModelOptions
from tests.support.gradients import assembled
from tests.support.jobs import JOBS
from tests.support.samples import TINY_RESNET, TINY_VIT, tiny_model


@pytest.fixture
def plan(cli, shards, tmp_path):
    def dry_run(scale, ranks, gib, *words):
        words = "--scale", scale, "--world-size", ranks, "--device-memory", gib, *words
        return cli("train", "--data-dir", shards, "--output-dir", tmp_path, "--dry-run", "--json", *words)[0]

    return dry_run


def test_any_number_of_gpus_gets_a_split_that_fits(plan):
    roomy, one, cramped = plan("small", 8, 80), plan("small", 1, 40), plan("xlarge", 512, 13.5)
    assert (roomy["micro_batches"], roomy["grad_checkpointing"]) == (1, False)
    assert one["micro_batches"] > 1
    assert not one["grad_checkpointing"]
    assert 25 < one["estimated_memory_gib"] < 40
    assert cramped["grad_checkpointing"]
    assert cramped["estimated_memory_gib"] < 13.5


def test_what_the_user_sets_stands(plan, logged):
    found = plan("small", 1, 20, "--batch-size", 2048)
    assert (found["micro_batch_size"], found["grad_checkpointing"]) == (2048, True)
    found = plan("small", 1, 20, "--batch-size", 2048, "--no-grad-checkpointing")
    assert (found["micro_batch_size"], found["grad_checkpointing"]) == (2048, False)
    assert sum("may not fit in memory" in line for line in logged) == 1


def test_a_resumed_run_keeps_its_split_and_its_bits_on_a_larger_machine(runs, monkeypatch):
    options = {"global_batch_size": 96, "max_steps": 4}
    monkeypatch.setattr("clipmill.run.memory._host_memory", lambda: 1.69 * 2**30)
    runs.train("unbroken", **options)
    runs.train(stop_after_step=2, **options)
    monkeypatch.undo()
    runs.train(**options)
    assert runs.latest()["run"]["batch"]["micro_batches"] > 1
    runs.assert_same_bits("run", "unbroken")


@pytest.mark.parametrize("vision", [TINY_VIT, TINY_RESNET])
def test_the_footprint_is_what_a_real_forward_pass_holds(tmp_path, vision):
    options = ModelOptions(model=tiny_model(tmp_path, vision))
    model, side = build_model(options).model, vision["image_size"]
    with torch.profiler.profile(profile_memory=True) as profile:
        outputs = model(torch.randn(256, 3, side, side), torch.randint(1000, (256, 24)))
    held = sum(event.self_cpu_memory_usage for event in profile.key_averages()) / len(outputs[0])
    assert 0.9 * held < sum(tower.kept for tower in measure_footprint(options, None).towers) < 1.7 * held


def test_only_as_many_blocks_are_recomputed_as_memory_demands(plan):
    shares = [plan("small", 1, gib, "--batch-size", 2048)["recomputed_share"] for gib in (200, 60, 30)]
    assert 0 == shares[0] < shares[1] < shares[2]
    assert plan("small", 1, 200, "--batch-size", 2048, "--grad-checkpointing")["recomputed_share"] == 1


def test_spare_memory_keeps_graphs(plan):
    kept = [plan("small", 1, gib, "--batch-size", 256)["kept_graphs"] for gib in (20, 80, 400)]
    assert 1 == kept[0] < kept[1] < kept[2] == 16


@pytest.mark.parametrize("job", ["caption", "clipself", "densevlm", "regionclip"])
def test_no_memory_is_set_aside_for_graphs_where_nothing_is_replayed(runs, tmp_path, job):
    options = runs.options | JOBS[job](tmp_path, None) | {"accum_freq": 2}
    plan, parts, _ = assembled(options, World(torch.device("cpu")))
    assert plan.split.kept_graphs == (2 if parts.method.objective.has_joint_loss else 1)
