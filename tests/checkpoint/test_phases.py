import json
import math
from functools import partial

import pytest
import torch

import clipmill
from clipmill.cli.train import resolve_options
from clipmill.config.layers import merge_layers
from clipmill.config.phases import phase_configs
from clipmill.errors import InputError
from clipmill.options.yaml_files import read_options, shipped_config
from clipmill.report.history import read_history
from tests.support import sabotage
from tests.support.runs import Runs
from tests.support.samples import pair_shards


def three_phases(shards, other):
    return [
        {"max_steps": 3, "force_image_size": 8},
        {"total_samples": 60, "global_batch_size": 20, "train_data": f"{shards}::{other}", "siglip": True},
        {
            "max_steps": 3,
            "force_image_size": 20,
            "force_context_length": 30,
            "global_batch_size": 9,
            "train_data": [{"data": str(other), "weight": 3}, {"data": str(shards)}],
            "lr_scheduler": "linear",
            "lr": 3e-4,
        },
    ]


@pytest.fixture(scope="module")
def phased(tmp_path_factory, model, shards, classes):
    """Jobs of three phases with three steps each, from a file. `unbroken` has run."""
    folder = tmp_path_factory.mktemp("phased")
    with Runs(folder, model, shards) as runs:
        phases = three_phases(shards, pair_shards(folder / "other", 40, 10, first=100))
        runs.options |= {"max_steps": None, "ema_decay": 0.9, "zeroshot_data": classes, "template": "a {c}"}
        runs.train("unbroken", phases=phases, best_metric="zeroshot_top1")
        (folder / "phases.yaml").write_text(json.dumps({"phases": phases}))
        runs.phases, runs.file = phases, folder / "phases.yaml"
        yield runs


def test_steps_samples_and_the_schedule_count_on(phased):
    assert list(phased.series("unbroken", "samples_seen").values()) == [12, 24, 36, 56, 76, 96, 105, 114, 123]
    shared = [5e-4, 1e-3, *(5e-4 * (1 + math.cos(math.pi * step / 7)) for step in range(4))]
    assert list(phased.series("unbroken", "lr").values()) == pytest.approx([*shared, 3e-4, 2e-4, 1e-4])
    assert list(phased.series("unbroken", "eval/zeroshot_top1")) == [0, 3, 6, 9]
    history = read_history(phased.output_dir / "unbroken", "unbroken")
    assert len(history.launches) == 1
    assert history.samples_at([0, 3, 5, 9]) == [0, 36, 76, 123]


def test_each_checkpoint_has_its_own_phases_model(phased, cli):
    assert phased.saved_steps("unbroken") == [3, 6, 9]
    for step, side in ((3, 8), (6, 16), (9, 20)):
        checkpoint = phased.checkpoints("unbroken") / f"step_{step}.pt"
        assert clipmill.load(checkpoint).model.visual.image_size == (side, side)
        [options] = cli("train", "--model", checkpoint, "--train-data", "x", "--print-config", "--json")
        assert options["force_image_size"] == ([side] if step != 6 else None)
    scores = phased.series("unbroken", "eval/zeroshot_top1")
    best = torch.load(phased.checkpoints("unbroken") / "best.pt", weights_only=True)
    assert best["step"] == max((3, 6, 9), key=scores.get)


def test_stopping_at_and_between_the_boundaries_changes_no_bit(phased, cli):
    assert phased.train("stopped", phases=phased.phases, stop_after_step=3).step == 3
    for stop in (3, 4, 6, 99):
        cli("train", "--config", phased.output_dir / "stopped" / "config.yaml", "--stop-after-step", stop)
    phased.assert_same_bits("stopped", "unbroken")
    key = "eval/ema_zeroshot_top1"
    assert phased.series("stopped", key) == phased.series("unbroken", key)


@pytest.mark.parametrize("step", [3, 6])
def test_a_branch_with_nothing_changed_goes_on_through_the_parents_phases(phased, step):
    own = {"output_dir": phased.output_dir, "name": f"branch {step}", "device": "cpu"}
    phases = {"phases": phased.phases} if step == 6 else {}
    clipmill.train({"continue_from": phased.checkpoints("unbroken") / f"step_{step}.pt", **own, **phases})
    assert phased.series(own["name"]) == {n: loss for n, loss in phased.series("unbroken").items() if n > step}


@pytest.mark.slow
def test_phases_that_change_nothing_are_an_unbroken_run(runs):
    runs.train("plain", data_order="lanes")
    runs.train(data_order="lanes", max_steps=None, phases=[{"max_steps": 3}, {"total_samples": 60}])
    runs.assert_same_bits("run", "plain")
    with pytest.raises(InputError, match="Phase 1 is over"):
        runs.train(data_order="lanes", phases=[{"max_steps": 4}, {"total_samples": 60}])
    runs.train(data_order="lanes", phases=[{"max_steps": 3}, {"total_samples": 60}, {"max_steps": 1}])
    assert runs.saved_steps() == [3, 8, 9]


@pytest.mark.slow
@pytest.mark.parametrize(("order", "fsdp"), [("indexed", None), ("lanes", True)])
def test_killed_at_and_between_the_boundaries_and_resumed_on_other_ranks(phased, order, fsdp):
    options = {"config": phased.file, "data_order": order, "lanes": 6 if order == "lanes" else None}
    options |= {"save_every_steps": 1, "zeroshot_data": None, "template": None}
    phased.finish(f"{order} whole", **options)
    # In the first phase, in the second one's first step, within it, while its end is saved, and in the last.
    deaths = [partial(sabotage.die_in_step, step) for step in (2, 4, 5)]
    deaths += [partial(sabotage.die_while_saving, 6), partial(sabotage.die_in_step, 8)]
    for death, ranks in zip(deaths, (2, None, 3, None, 2), strict=True):
        job = phased.start(order, ranks, before=death, fsdp=ranks and fsdp, **options)
        assert -9 in job.wait(), job.stderr
    phased.finish(order, **options)
    assert phased.series(order) == pytest.approx(phased.series(f"{order} whole"), rel=1e-4)
    for part in ("state_dict", "state_dict_ema"):
        ours, whole = (phased.latest(name)[part]["visual.positional_embedding"] for name in (order, f"{order} whole"))
        torch.testing.assert_close(ours, whole, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_open_batch_sizes_and_lanes_stay_as_the_first_launch_chose_them(runs, cli, tmp_path):
    phases = [{"max_steps": 2}, {"total_samples": 64, "batch_size": 8}]
    (tmp_path / "ramp.yaml").write_text(json.dumps({"phases": phases}))
    options = {"config": tmp_path / "ramp.yaml", "global_batch_size": None, "batch_size": 4, "max_steps": None}
    cli(*runs.words(**options, stop_after_step=1, stream=True))
    [plan] = cli(*runs.words(**options, stream=True), "--dry-run", "--world-size", 2, "--json")
    assert [(each["global_batch_size"], each["last_step"]) for each in plan["phases"]] == [(4, 2), (8, 10)]
    assert plan["lanes"] == 16


def test_a_dry_run_shows_each_phases_share_of_the_flops(phased, cli):
    [plan] = cli(*phased.words("planned", config=phased.file), "--dry-run", "--json")

    def tower(tokens, width):  # the matrix products of two blocks
        return 2 * (24 * tokens * width**2 + 4 * tokens**2 * width)

    def flops(samples, side, tokens):
        return samples * (tower((side // 4) ** 2 + 1, 32) + 2 * side**2 * 3 * 32 + tower(tokens, 8))

    expected = [flops(36, 8, 24), flops(60, 16, 24), flops(27, 20, 30)]
    shares = [each["flops_share"] for each in plan["phases"]]
    assert shares == pytest.approx([each / sum(expected) for each in expected], abs=0.01)


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ({}, "In phase 2: give the phase's own length"),
        ({"max_steps": 1, "force_image_sise": 8}, r"\(in phase 2\) is not an option"),
        ({"max_steps": 1, "lr": "fast"}, r"--lr \(in phase 2\)"),
        ({"max_steps": 1, "model": "RN50"}, "In phase 2: model applies to the whole run"),
        ({"total_samples": 11}, "In phase 2: it is shorter than one batch of 12"),
        ({"max_steps": 1, "train_data": "/nowhere/00000.tar"}, "In phase 2: "),
        ({"max_steps": 1, "wd_exclude": "nothing"}, "In phase 2: --wd-exclude nothing matches no parameter"),
    ],
)
def test_a_mistake_in_a_later_phase_shows_before_step_1(runs, phase, message):
    with pytest.raises(InputError, match=message):
        runs.train(phases=[{"max_steps": 1}, phase])
    assert runs.lines() == []


def test_what_a_run_says_of_a_source_stays_with_that_source():
    run = {"train_data": "/a::/b", "train_data_upsampling_factors": "2::3", "subset": "/kept.npy"}
    phases = [{"max_steps": 1, "train_data": "/c::/b"}, {"max_steps": 1, "train_data": "/c"}]
    configs = phase_configs(resolve_options(merge_layers(("", run | {"phases": phases}))))
    assert [(each.train_data_upsampling_factors, each.subset) for each in configs] == [
        ("1::3", "::/kept.npy"),
        (None, None),
    ]


@pytest.mark.parametrize("preset", ["clipa", "cooldown"])
def test_the_presets_train(runs, preset, shards, tmp_path):
    options = read_options(shipped_config(f"recipes/{preset}.yaml"))
    for phase in options["phases"]:
        phase |= {"total_samples": 12} | ({"train_data": f"{shards}::{shards}"} if "train_data" in phase else {})
    assert (
        clipmill.train(
            options | runs.options | {"global_batch_size": 6, "force_context_length": 4} | {"stop_after_step": 1}
        ).total_steps
        == 4
    )
