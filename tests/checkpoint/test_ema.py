"""`--ema-decay`."""

from functools import partial

import pytest
import torch
from torch import nn

import clipmill
from clipmill.engine.ema import EMA
from tests.support import sabotage

DECAY = 0.8
EVERY_STEP = {"ema_decay": DECAY, "save_every_steps": 1, "keep_checkpoints": 0}


def assert_is_the_average_of(runs, steps):
    """By the closed formula, from the checkpoints of those steps."""
    stored = [torch.load(head(runs.checkpoints() / f"step_{step}.pt"), weights_only=True) for step in steps]
    shares = DECAY ** torch.arange(len(steps), dtype=torch.float64).flip(0)
    expected = {
        name: (sum(share * each["state_dict"][name].double() for share, each in zip(shares, stored, strict=True)))
        / shares.sum()
        for name in stored[0]["state_dict"]
    }
    torch.testing.assert_close(stored[-1]["state_dict_ema"], expected, rtol=1e-6, atol=1e-7, check_dtype=False)


def head(checkpoint):
    return checkpoint / "weights.pt" if checkpoint.is_dir() else checkpoint


def test_it_is_evaluated_resumes_with_the_same_bits_and_leaves_training_alone(runs, classes, cli):
    options = {"zeroshot_data": str(classes), "eval_every_steps": 4, "lr": 1e-2, **EVERY_STEP}
    runs.train(stop_after_step=3, **options)
    folder = runs.train(**options).folder
    assert_is_the_average_of(runs, range(1, 9))
    runs.train("unbroken", **options)
    averaged = runs.latest()["state_dict_ema"]
    torch.testing.assert_close(averaged, runs.latest("unbroken")["state_dict_ema"], rtol=0, atol=0)
    torch.testing.assert_close(clipmill.load(folder, ema=True).model.state_dict(), averaged, rtol=0, atol=0)
    runs.train("plain", lr=1e-2)
    runs.assert_same_bits("run", "plain")

    torch.save(averaged, folder / "averaged.pt")
    runs.train("check", pretrained=str(folder / "averaged.pt"), zeroshot_data=str(classes), max_steps=1)
    [expected], ours = [line for line in runs.lines("check") if line["step"] == 0], runs.lines()[-1]
    names = [name.removeprefix("eval/") for name in expected if name != "step"]
    assert [ours[f"eval/ema_{n}"] for n in names] == [expected[f"eval/{n}"] for n in names]
    assert [ours[f"eval/ema_{n}"] for n in names] != [ours[f"eval/{n}"] for n in names]


def test_it_may_begin_and_end_at_a_resume(runs, logged):
    runs.train(stop_after_step=2)
    runs.train(stop_after_step=5, **EVERY_STEP)
    assert_is_the_average_of(runs, [3, 4, 5])
    runs.train()
    assert "state_dict_ema" not in runs.latest()
    assert any(f"Pass --ema-decay {DECAY} to keep it" in line for line in logged)


@pytest.mark.slow
def test_it_leaves_out_a_skipped_step_and_moves_between_fsdp_and_ddp(runs, classes):
    options = {"zeroshot_data": classes, "eval_every_steps": 2, "max_steps": 6, **EVERY_STEP}
    runs.finish(ranks=2, stop_after_step=3, before=partial(sabotage.poison, [2]), **options)
    runs.finish(ranks=2, fsdp=True, **options)
    assert_is_the_average_of(runs, [1, 3, 4, 5, 6])
    assert list(runs.series(key="eval/ema_zeroshot_top1")) == [0, 2, 4, 6]


def test_it_copies_no_frozen_weights_and_reads_nothing_from_the_device():
    model = nn.Linear(3, 2, device="meta")
    model.bias.requires_grad_(False)
    average = EMA(dict(model.named_parameters()), DECAY, torch.device("meta"))
    average.update(torch.zeros((), dtype=torch.bool, device="meta"))
    assert list(average.weights) == ["weight"]


def test_the_memory_estimate_includes_it(runs, cli):
    [plain], [averaged] = (cli(*runs.words(ema_decay=decay), "--dry-run", "--json") for decay in (None, DECAY))
    parameters = sum(weight.numel() for weight in clipmill.load(runs.options["model"]).model.parameters())
    # On a CPU, the copy that a checkpoint is written from has it too.
    assert (averaged["estimated_memory_gib"] - plain["estimated_memory_gib"]) * 2**30 == pytest.approx(8 * parameters)
