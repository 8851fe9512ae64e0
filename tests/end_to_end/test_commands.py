import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from clipmill.cli import main
from clipmill.distributed import World
from tests.support.gradients import assembled, first_batches
from tests.support.processes import children_of
from tests.support.samples import caption, pair, pair_shards
from tools.s3_server import free_port

CHECKOUT = Path(__file__).parents[2]


def torchrun(words):
    launcher = ["torch.distributed.run", "--nproc-per-node", "2", "--master-port", str(free_port())]
    return [sys.executable, "-m", *launcher, "-m", "clipmill", *words]


@pytest.mark.slow
def test_torchrun_saves_on_sigterm_and_another_launch_finishes(runs):
    with subprocess.Popen(torchrun(runs.words(max_steps=10**6, workers=1)), stderr=subprocess.PIPE, text=True) as agent:
        try:
            while not runs.lines() and agent.poll() is None:
                time.sleep(0.05)
            assert len(children_of(agent.pid)) == 2
        finally:
            agent.send_signal(signal.SIGTERM)
        assert "Stopped (" in agent.communicate(timeout=60)[1]
    [step] = runs.saved_steps()
    output = runs.finish(ranks=2, max_steps=step + 3, json=True).stdout
    assert json.loads(output)["finished"]
    assert list(runs.series()) == list(range(1, step + 4))


def test_a_dry_run_prints_the_plan_and_makes_no_run(runs, capsys):
    options = {"global_batch_size": 13, "batch_size": 2, "max_steps": None, "total_samples": "2.5e2", "siglip": True}
    assert main(runs.words(dry_run=True, json=True, world_size=3, **options)) == 0
    plan = json.loads(capsys.readouterr().out)
    expected = {"loss": "siglip", "lr": 1e-3, "warmup": 2, "global_batch_size": 13, "rank_batch_sizes": [5, 4, 4]}
    expected |= {"micro_batches": 3, "total_steps": 19, "samples": 100, "shards": 4, "model": runs.options["model"]}
    assert {key: plan[key] for key in expected} == expected
    assert "beta2" in plan
    assert main(runs.words(dry_run=True, world_size=2, global_batch_size=None, batch_size=5, accum_freq=3)) == 0
    assert "30 over 2 rank(s): 15 each, in 3 micro-batch(es) of up to 5" in capsys.readouterr().out
    assert not runs.output_dir.exists()


def test_the_run_folder_and_its_config_repeat_the_run(runs):
    job = runs.finish(log_every_n_steps=3, report_to="tensorboard,wandb", aug_cfg="scale=(0.5,1)")
    folder = runs.output_dir / "run"
    assert job.stdout == f"{folder}\n"
    assert re.search("text tower +fast", job.stderr)
    assert "\x1b" not in job.stderr
    assert list(runs.series(key="samples_seen").items()) == [(3, 36), (6, 72), (8, 96)]
    for key in ("loss", "lr", "grad_norm", "samples_per_second", "data_wait"):
        assert runs.lines()[0][key] > 0, key
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
    assert {event.step: event.value for event in events} == pytest.approx(runs.series())
    [wandb_log] = folder.glob("wandb/offline-run-*/*.wandb")
    assert b"train/grad_norm" in wandb_log.read_bytes()

    assert main(["train", "--config", str(folder / "config.yaml"), "--name", "again", "--report-to", "none"]) == 0
    runs.assert_same_bits("run", "again")


def test_a_missing_extra_is_named(runs, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(runs.words(report_to="wandb")) == 2
    assert "[wandb] extra" in capsys.readouterr().err


def test_samples_lists_what_a_step_was_given(runs, tmp_path, capsys):
    data = pair_shards(tmp_path / "data", 12, replace={4: {"jpg": b"", "txt": b"x"}})
    options = {"train_data": data, "aug_cfg": "scale=(0.2,1)", "fast_towers": False, "max_damaged_fraction": 1}
    folder = runs.train(**options).folder
    assert main(["samples", str(folder), "--step", "3", "--json"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert sorted(int(row["replaces"] or row["key"]) for row in rows) == list(range(12))

    world = World(torch.device("cpu"))
    plan, parts, loader = assembled(runs.options | options, world)
    [batch] = first_batches(plan, loader, world, steps=3)[2]
    assert torch.equal(parts.built.tokenizer([row["caption"] for row in rows]), batch["tokens"])
    for row, image in zip(rows, batch["images"], strict=True):
        assert row["caption"] == caption(int(row["key"]))
        left, top, width, height = row["crop"]
        original = Image.open(io.BytesIO(pair(int(row["key"]))[1]["jpg"]))
        crop = original.crop((left, top, left + width, top + height)).resize((16, 16), Image.Resampling.BICUBIC)
        assert np.abs(np.array(crop, dtype=int) - image.numpy()).max() <= 2

    pair_shards(data, 12, first=50)
    assert main(["samples", str(folder), "--step", "3"]) == 2
    assert "other content" in capsys.readouterr().err


def use_terminal(name):
    os.environ["TERM"] = "xterm"
    os.dup2(os.open(name, os.O_WRONLY), 2)


def test_a_terminal_gets_a_bar_with_the_time_left(runs):
    screen, terminal = pty.openpty()
    job = runs.start(before=partial(use_terminal, os.ttyname(terminal)), max_steps=10**6, log_every_n_steps=10**6)
    shown = b""
    while not re.search(rb"training.*/1000000.*\d:\d\d:\d\d.* left", shown):
        assert select.select([screen], [], [], 60)[0], shown
        shown += os.read(screen, 4096)
    job.kill()
    os.close(screen)
    os.close(terminal)


@pytest.mark.slow
def test_the_demo_learns_when_installed_from_a_wheel_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    install = ["install", "--quiet", "--no-index", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    program = (
        "from clipmill.options.yaml_files import shipped_config; print(shipped_config('recipes/contrastive.yaml'))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], **outside).startswith(str(tmp_path / "site"))

    words = ["demo", "-o", "a demo", "--json", "--max-steps", "30", "--warmup", "5", "--device", "cpu"]
    result = json.loads(subprocess.check_output([sys.executable, tmp_path / "site/bin/clipmill", *words], **outside))
    assert result["zeroshot_top1"]["0"] < 2 * result["chance"] < result["zeroshot_top1"]["30"]
    assert (tmp_path / "a demo" / "checkpoints" / "epoch_latest.pt").is_file()
