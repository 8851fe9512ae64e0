"""Taking over from open_clip's real trainer. Each batch is the whole data, so both see the same in every step."""

import logging
import shutil
from unittest import mock

import numpy as np
import open_clip
import open_clip_train.main
import pytest
import torch
from open_clip_train.optim import OptimizerCfg, create_optimizer
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from clipmill.models.weights import weights_file
from tests.support.processes import Job
from tests.support.runs import command as run_command
from tests.support.samples import WORDS, picture, tiny_model

SAMPLES = 6
pytestmark = pytest.mark.filterwarnings("ignore:Unused augmentation", "ignore:'pin_memory'")


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("takeover")
    for number in range(SAMPLES):
        picture(number, (16, 16)).save(folder / f"{number}.png")
    rows = (f"{folder}/{number}.png\t{' '.join(WORDS[number : 2 * number + 1])}\n" for number in range(SAMPLES))
    (folder / "pairs.csv").write_text("filepath\ttitle\n" + "".join(rows))
    return [
        *("--model", tiny_model(folder / "model"), "--train-data", str(folder / "pairs.csv"), "--name", "run"),
        *(f"--batch-size={SAMPLES}", "--epochs=5", "--warmup=1", "--lr=1e-2", "--precision=fp32", "--workers=0"),
        *("--device=cpu", "--report-to=none", "--eps=1e-4", "--aug-cfg", "scale=(1,1)", "ratio=(1,1)"),
    ]


def train_with_open_clip(words, folder):
    """To the end. Returns a copy of the run folder as it was after two epochs."""
    with mock.patch.object(logging.root, "handlers", []), mock.patch("open_clip_train.main.setup_logging"):
        open_clip_train.main.main([*words, "--logs", str(folder / "whole"), "--save-most-recent"])
    run = shutil.copytree(folder / "whole" / "run", folder / "runs" / "run")
    for epoch in (3, 4, 5):
        (run / "checkpoints" / f"epoch_{epoch}.pt").unlink()
    shutil.copy(run / "checkpoints" / "epoch_2.pt", run / "checkpoints" / "epoch_latest.pt")
    (run / "out.log").write_text("open_clip's log\n")
    return run


@pytest.fixture(scope="module")
def theirs(flags, tmp_path_factory):
    train_with_open_clip(flags, folder := tmp_path_factory.mktemp("theirs"))
    return folder


def saved(folder, epoch):
    return torch.load(folder / "whole/run/checkpoints" / f"epoch_{epoch}.pt", weights_only=True)


def assert_ends_as(runs, expected):
    ours = torch.load(runs.checkpoints() / "step_5.pt", weights_only=True)["state_dict"]
    torch.testing.assert_close(ours, dict(expected), atol=2e-6, rtol=0)


def test_the_next_updates_are_open_clips_and_its_files_stay(flags, theirs, runs, cli, logged):
    run = shutil.copytree(theirs / "runs/run", runs.output_dir / "run")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    command = ["train", *flags, "--logs", runs.output_dir, "--resume", "latest", "--log-every-n-steps", 1]
    command += ["--keep-checkpoints", 1, "--batch-size", 4]
    assert cli(*command, "--dry-run", "--json")[0]["completed_steps"] == 2
    cli(*command, "--stop-after-step", 3)
    cli(*command)
    assert_ends_as(runs, saved(theirs, 5)["state_dict"])
    assert list(runs.series()) == [3, 4, 5]
    assert sum("The data order starts from the beginning" in line for line in logged) == 2
    assert not any("other settings" in line or "changed options" in line for line in logged)
    assert {path: path.read_bytes() for path in before} == before
    assert torch.load(weights_file(str(run)), weights_only=True)["step"] == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        "--opt timm/lamb --siglip --grad-clip-norm 0.5 --opt-kwargs trust_clip=True",
        "--image-layer-decay 0.8 --text-layer-decay 0.9 --lock-image --lock-image-unlocked-groups 2",
    ],
)
def test_other_optimizers_and_groups_are_taken_over(flags, runs, cli, tmp_path, more):
    run = train_with_open_clip([*flags, *more.split()], tmp_path)
    command = [
        "train",
        *flags,
        *more.split(),
        "--logs",
        runs.output_dir,
        "--resume",
        run / "checkpoints/epoch_latest.pt",
    ]
    cli(*command, "--stop-after-step", 4)
    cli(*command)
    assert_ends_as(runs, saved(tmp_path, 5)["state_dict"])


def as_version_2(checkpoint, model):
    """With DDP's names, other groups, a learning rate of numpy's and no step."""
    named = dict(model.named_parameters())
    exempt = [name for name, p in named.items() if p.ndim < 2 or "ln" in name or "bias" in name]
    today = optimizer_of(checkpoint, model)
    old = torch.optim.AdamW(
        [
            {"params": [named[name] for name in exempt], "weight_decay": 0.0},
            {"params": [p for name, p in named.items() if name not in exempt], "weight_decay": 0.2},
        ],
        lr=np.float64(today.param_groups[0]["lr"]),
    )
    old.state.update(today.state)
    weights = {f"module.{name}": tensor for name, tensor in checkpoint["state_dict"].items()}
    scaler = {"scale": 512.0, "_growth_tracker": 7}
    return {"epoch": 2, "name": "run", "state_dict": weights, "optimizer": old.state_dict(), "scaler": scaler}


def as_under_fsdp(checkpoint, model):
    optimizer = get_optimizer_state_dict(model, optimizer_of(checkpoint, model))
    scale = optimizer["state"]["logit_scale"]
    scale |= {kind: scale[kind].reshape(1) for kind in ("exp_avg", "exp_avg_sq")}
    return checkpoint | {"optimizer": optimizer, "scaler": {"scale": 512.0, "_growth_tracker": 7}}


def optimizer_of(checkpoint, model):
    optimizer = create_optimizer(model, OptimizerCfg())
    optimizer.load_state_dict(checkpoint["optimizer"])
    return optimizer


@pytest.mark.parametrize("rewrite", [as_version_2, as_under_fsdp])
def test_older_and_gathered_checkpoints_are_taken_over(flags, theirs, runs, cli, tmp_path, rewrite):
    torch.save(rewrite(saved(theirs, 2), open_clip.create_model(flags[1])), tmp_path / "epoch_2.pt")
    cli("train", *flags, "--logs", runs.output_dir, "--resume", tmp_path / "epoch_2.pt")
    assert_ends_as(runs, saved(theirs, 5)["state_dict"])
    assert (runs.latest()["guard"]["loss_scale"], runs.latest()["guard"]["clean_steps"]) == (512, 7)


@pytest.mark.slow
def test_shards_on_two_ranks_take_over(flags, theirs, runs):
    words = ["train", *flags, "--logs", runs.output_dir, "--resume", theirs / "runs/run/checkpoints/epoch_2.pt"]
    job = Job(run_command, [*words, "--fsdp"], ranks=2)
    assert not any(job.wait()), job.stderr
    torch.testing.assert_close(runs.latest()["state_dict"], saved(theirs, 5)["state_dict"], atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_run_folder_in_a_bucket_is_taken_over(flags, theirs, runs, cli, bucket):
    bucket.upload(theirs / "runs/run", "run")
    before = {key: bucket.get(key) for key in bucket.keys("")}
    for stop in (3, 5):
        cli("train", *flags, "--logs", bucket.url, "--stop-after-step", stop)
    assert {key: bucket.get(key) for key in before} == before
    runs.download(bucket)
    assert_ends_as(runs, saved(theirs, 5)["state_dict"])


def test_an_epoch_keeps_the_steps_that_open_clip_rounded_it_to(flags, theirs, runs, cli, tmp_path, logged):
    torch.save(saved(theirs, 2) | {"global_step": 4, "samples_seen": 4 * SAMPLES}, tmp_path / "epoch_2.pt")
    command = ["train", *flags, "--logs", runs.output_dir, "--resume", tmp_path / "epoch_2.pt", "--json"]
    assert cli(*command, "--stop-after-step", 5)[0]["total_steps"] == 10
    assert cli(*command, "--dry-run")[0]["total_steps"] == 10
    assert not any("changed options" in line for line in logged)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--opt timm/lamb", "its optimizer is not timm/lamb"),
        ("--fast", "its optimizer is not muon"),
        ("--lock-text", "other parameters"),
        ("--siglip", "other parameters"),
        ("--force-image-size 24", "other parameters"),
        ("--global-batch-size 3", "a global batch of 6"),
        ("--epochs 2", "Raise --epochs"),
    ],
)
def test_another_run_is_refused(flags, theirs, cli, more, expected):
    assert expected in cli("train", *flags, "--logs", theirs / "runs", *more.split(), "--dry-run", fails=2)


def test_phases_keep_their_batch_and_a_new_warmup_begins_at_their_step(flags, theirs, runs, cli, tmp_path):
    shutil.copytree(theirs / "runs/run", runs.output_dir / "run")
    (tmp_path / "phases.yaml").write_text("phases: [{max_steps: 4}, {max_steps: 1}]")
    more = "--batch-size=4", "--lr-scheduler=const", "--rewarmup=2", "--log-every-n-steps=1"
    cli("train", *flags, "--logs", runs.output_dir, "--config", tmp_path / "phases.yaml", *more)
    assert runs.series("run", "samples_seen") == {step: SAMPLES * step for step in (3, 4, 5)}
    assert list(runs.series("run", "lr").values()) == pytest.approx([5e-3, 1e-2, 1e-2])


def test_other_settings_are_warned_of(flags, theirs, cli, logged):
    cli("train", *flags, "--logs", theirs / "runs", "--lr", 0.1, "--wd", 0, "--beta2", 0.5, "--dry-run")
    [warning] = [line for line in logged if "other settings than open_clip's" in line]
    assert "learning rate of step 2 was 1.000e-02" in warning
    assert "weight decay was 0.2" in warning
    assert "betas was (0.9, 0.999)" in warning
