import json
import shutil

import open_clip
import pytest
import torch

from clipmill.errors import ClipmillError, InputError
from tests.support.runs import flip_a_bit
from tests.support.samples import TINY_TEXT, TINY_VIT, pair_shards


def damage(path):
    path.write_bytes(flip_a_bit(path.read_bytes()))


def test_the_same_command_continues_and_then_says_that_it_is_finished(runs, logged):
    assert runs.train(stop_after_step=0).checkpoint is None
    assert [runs.train(stop_after_step=step).step for step in (3, 3, 2, 99)] == [3, 3, 3, 8]
    before = runs.lines()
    assert runs.train().finished
    assert "is finished" in logged[-1]
    assert runs.lines() == before
    runs.train("unbroken")
    runs.assert_same_bits("run", "unbroken")


def test_a_damaged_newest_checkpoint_is_set_aside_and_the_log_says_why(runs):
    for name in ("run", "unbroken"):
        runs.train(name, save_every_steps=2)
    damage(runs.checkpoints() / "step_8.pt")
    (runs.checkpoints() / "step_6.pt").write_bytes(b"")
    runs.train(save_every_steps=2)
    runs.assert_same_bits("run", "unbroken")
    log = (runs.output_dir / "run" / "out.log").read_text()
    assert "step_8.pt is damaged (its checksum does not match)" in log
    assert "step_6.pt is damaged (it is truncated" in log
    assert (runs.checkpoints() / "step_8.pt.set-aside-1").exists()


def test_a_run_never_starts_again_in_silence(runs):
    runs.train(stop_after_step=2)
    damage(runs.checkpoints() / "step_2.pt")
    with pytest.raises(InputError, match="no intact one is left"):
        runs.train()
    with pytest.raises(InputError, match="is damaged"):
        runs.train("other", resume=runs.checkpoints() / "step_2.pt")
    shutil.rmtree(runs.checkpoints())
    runs.checkpoints().write_text("no longer a folder")
    with pytest.raises(ClipmillError, match="Cannot list"):
        runs.train()
    assert list(runs.series()) == [1, 2]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [20]),
        ({"save_every_steps": 3}, [15, 18, 20]),
        ({"save_every_minutes": 1e-9, "keep_checkpoints": 1}, [20]),
        ({"save_every_minutes": 1e-9, "delete_previous_checkpoint": True}, [19, 20]),
        ({"save_every_steps": 3, "save_frequency": 1}, [8, 16, 18, 20]),
        ({"save_frequency": 1, "train_num_samples": 50, "keep_checkpoints": 0}, [4, 8, 12, 16, 20]),
    ],
)
def test_what_is_saved_and_kept(runs, options, kept):
    runs.train(max_steps=20, **options)
    assert runs.saved_steps() == kept
    assert runs.latest()["step"] == 20


def test_another_run_is_refused_with_the_difference(runs, tmp_path, shards):
    runs.train(stop_after_step=2)
    config = (runs.output_dir / "run" / "config.yaml").read_text()
    for options, difference in [
        ({"train_data": shards / "00000.tar"}, "was 100 samples in 4 shards, and is now 30 samples in 1"),
        ({"train_data": pair_shards(tmp_path / "other", 100, 30, first=100)}, "other content"),
        ({"force_quick_gelu": True}, "quick_gelu was None, and is now True"),
        ({"force_image_size": 32}, "vision_cfg.image_size was 16, and is now 32"),
        ({"image_mean": 0.5}, "the images' mean was"),
        ({"siglip": True}, "--siglip was False"),
        ({"seed": 1}, "--seed was 0, and is now 1"),
        ({"global_batch_size": 6}, "--global-batch-size was 12"),
        ({"read_run": 4}, "--read-run was 1"),
    ]:
        with pytest.raises(InputError, match=difference):
            runs.train(**options)
    assert (runs.output_dir / "run" / "config.yaml").read_text() == config
    assert runs.saved_steps() == [2]


def test_moved_data_resumes_and_a_changed_schedule_is_reported(runs, tmp_path, shards, logged):
    runs.train(read_run=4)
    moved = shutil.copytree(shards, tmp_path / "moved", copy_function=shutil.copyfile)
    assert runs.train(train_data=moved, max_steps=10).step == 10
    assert any("--max-steps was 8, and is now 10" in line for line in logged)
    assert runs.latest()["run"]["config"]["read_run"] == 4


@pytest.mark.parametrize("name", ["run", "branch"])
def test_a_path_resumes_that_checkpoint_and_the_same_command_goes_on_from_there(runs, name):
    runs.train("unbroken")
    runs.train(save_every_steps=3)
    options = {"resume": runs.checkpoints() / "step_3.pt"}
    assert runs.train(name, stop_after_step=5, **options).step == runs.latest(name)["step"] == 5
    early = runs.lines(name)
    runs.train(name, **options)
    assert runs.lines(name)[: len(early)] == early
    torch.testing.assert_close(runs.latest(name)["state_dict"], runs.latest("unbroken")["state_dict"], rtol=0, atol=0)
    with pytest.raises(InputError, match="did not start from"):
        runs.train("unbroken", **options)


def test_a_step_back_is_taken_again_only_with_other_options(runs):
    runs.train(save_every_steps=3, stop_after_step=6)
    back = {"resume": runs.checkpoints() / "step_3.pt", "save_every_steps": 1, "keep_checkpoints": 1}
    runs.train(stop_after_step=5, **back)
    runs.train(stop_after_step=6)
    assert runs.train(stop_after_step=4, **back).step == 6
    assert runs.train(stop_after_step=4, lr=1e-4, **back).step == 4
    assert runs.saved_steps() == [3, 4]


def test_nothing_resets_a_run_or_passes_for_a_new_one(runs, logged):
    runs.train()
    torch.save(runs.latest()["state_dict"], runs.checkpoints() / "averaged.pt")
    with pytest.raises(InputError, match="did not start from"):
        runs.train(resume=runs.checkpoints() / "averaged.pt")
    with pytest.raises(InputError, match=r"(?s)no steps left.*--lr was"):
        runs.train(lr=1)
    assert runs.saved_steps() == [8]
    assert len(runs.series()) == 8
    first = runs.train(None, max_steps=1).folder
    runs.train(None, max_steps=2)
    assert any("start a new run" in line and first.name in line for line in logged)


def test_a_checkpoint_as_pretrained_weights_is_verified_and_compared(runs, logged):
    checkpoint = runs.train(force_quick_gelu=True, max_steps=1).checkpoint
    runs.train("second", pretrained=checkpoint, max_steps=1)
    assert any("quick_gelu was True, and is now False" in line for line in logged)
    damage(checkpoint)
    with pytest.raises(InputError, match="is damaged"):
        runs.train("third", pretrained=checkpoint)


def test_bare_weights_start_a_fine_tune(runs, tmp_path):
    runs.train("first")
    weights = runs.latest("first")["state_dict"]
    torch.save({"epoch": 1, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, tmp_path / "open_clip.pt")
    options = {"resume": tmp_path / "open_clip.pt", "lr": 0, "seed": 5}
    runs.train(stop_after_step=2, **options)
    (tmp_path / "open_clip.pt").unlink()
    runs.train(**options)
    assert list(runs.series()) == list(range(1, 9))
    torch.testing.assert_close(runs.latest()["state_dict"], weights, rtol=0, atol=0)


def test_a_newer_format_is_refused(runs, tmp_path):
    runs.train(max_steps=1)
    torch.save(runs.latest() | {"clipmill_format": 3}, tmp_path / "future.pt")
    with pytest.raises(InputError, match="format 3, from a newer clipmill"):
        runs.train("other", resume=tmp_path / "future.pt")


@pytest.mark.parametrize("siglip", [False, True])
def test_open_clip_creates_its_model_from_our_checkpoint(runs, tmp_path, siglip):
    architecture = {"embed_dim": 16, "vision_cfg": TINY_VIT, "text_cfg": TINY_TEXT}
    (tmp_path / "ViT-for-tests.json").write_text(json.dumps(architecture))
    open_clip.add_model_config(tmp_path / "ViT-for-tests.json")
    runs.train(model="ViT-for-tests", siglip=siglip)
    latest, bias = str(runs.checkpoints() / "epoch_latest.pt"), {"init_logit_bias": -10} if siglip else {}
    model = open_clip.create_model("ViT-for-tests", pretrained=latest, **bias)
    torch.testing.assert_close(model.state_dict(), runs.latest()["state_dict"], rtol=0, atol=0)
