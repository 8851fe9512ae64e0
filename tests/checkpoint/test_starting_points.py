"""Starting from runs, folders and other programs' files."""

import shutil

import pytest
import torch

import clipmill
from clipmill.errors import InputError
from tests.support.published import tiny_transformers_model
from tests.support.regions import region_job


@pytest.mark.parametrize(
    "names", [["epoch_1.pt", "epoch_10.pt", "epoch_2.pt"], ["epoch_latest.pt"], ["best.pt"], ["../checkpoint-500"]]
)
def test_no_run_starts_over_among_other_checkpoints(runs, cli, names):
    runs.checkpoints().mkdir(parents=True)
    for name in names:
        torch.save({"epoch": 1, "state_dict": {}}, runs.checkpoints() / name)
    before = sorted(runs.output_dir.rglob("*"))
    for extra in ([], ["--dry-run"]):
        error = cli(*runs.words(), *extra, fails=2)
        assert "another trainer's" in error
        assert error.strip().endswith(f"{max(names, key=len).removeprefix('../')}.")
    assert sorted(runs.output_dir.rglob("*")) == before


def test_a_run_may_start_from_the_checkpoint_beside_it(runs, model):
    runs.checkpoints().mkdir(parents=True)
    torch.save({"state_dict": clipmill.load(model).model.state_dict()}, theirs := runs.checkpoints() / "epoch_1.pt")
    runs.train(resume=theirs, stop_after_step=1)
    assert runs.train(max_steps=2).finished
    assert theirs.is_file()


def assert_starts_from(runs, name, expected, **options):
    runs.train(name, lr=0, max_steps=1, **options)
    torch.testing.assert_close(runs.latest(name)["state_dict"], expected, rtol=0, atol=0)


def test_runs_and_folders_serve_as_the_model_and_as_weights(runs, tmp_path):
    shape = {"force_image_size": 24, "siglip": True}
    run = runs.train(max_steps=2, export="native", **shape).folder
    weights = runs.latest()["state_dict"]
    (tmp_path / "bare").mkdir()
    shutil.copy(run / "export" / "open_clip_model.safetensors", tmp_path / "bare" / "mine.safetensors")
    for number, options in enumerate(
        [
            {"model": run},
            {"model": run / "checkpoints" / "step_2.pt"},
            {"model": run / "export"},
            {"model": None, "pretrained": run},
            *({"pretrained": folder, **shape} for folder in (run, run / "export", tmp_path / "bare")),
        ]
    ):
        assert_starts_from(runs, f"from-{number}", weights, **options)
    with pytest.raises(InputError, match="--model NAME --pretrained"):
        runs.train("bare", model=tmp_path / "bare")


def test_a_folder_of_weights_with_other_settings_is_warned_of(runs, cli, logged):
    run = runs.train(max_steps=1, export="native", force_quick_gelu=True).folder
    for folder in (run, run / "export"):
        logged.clear()
        cli(*runs.words("next", pretrained=folder), "--dry-run")
        assert any("quick_gelu was True" in message for message in logged)


def test_transformers_folders_need_no_prefix_and_their_weights_name_it(runs, tmp_path):
    name = tiny_transformers_model(folder := tmp_path / "clip", "clip")
    weights = clipmill.load(name).model.state_dict()
    assert_starts_from(runs, "model", weights, model=folder)
    assert_starts_from(runs, "again", weights, model=runs.output_dir / "model")
    for pretrained in (folder, folder / "model.safetensors"):
        with pytest.raises(InputError, match=f"Pass --model hf:{folder},"):
            runs.train(pretrained=pretrained)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_named_with_its_cure(runs, tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.zeros(2)).save(tmp_path / "ViT-B-32.pt")
    with pytest.raises(InputError, match=r"TorchScript.*--pretrained openai"):
        runs.train(pretrained=tmp_path / "ViT-B-32.pt")


@pytest.mark.parametrize("recipe", ["clipself", "regionclip", "caption"])
def test_a_sigmoid_run_starts_recipes_that_have_no_such_loss(runs, tmp_path, recipe):
    first = runs.train(max_steps=1, siglip=True)
    job = {"recipe": recipe} if recipe == "caption" else region_job(recipe, tmp_path)
    assert runs.train("next", **job | {"model": first.checkpoint, "max_steps": 1}).finished
