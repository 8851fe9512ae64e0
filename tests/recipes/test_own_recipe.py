"""A recipe from outside has the powers of a built-in one."""

import shutil

import open_clip
import pytest
import torch
import yaml
from safetensors.torch import load_file

import clipmill
from tests.released.observing import flags_in_help, output_of, printed_options, run_name
from tests.support import own_recipe


@pytest.fixture
def recipe(tmp_path):
    return f"{shutil.copy(own_recipe.__file__, tmp_path / 'mine.py')}:RECIPE"


def assert_same_heads(runs, first, second, **tolerances):
    for key in ("state_dict_recipe", "state_dict_ema_recipe"):
        torch.testing.assert_close(runs.latest(first)[key], runs.latest(second)[key], **tolerances)


def test_it_trains_resumes_and_exports_with_its_own_flag_loss_and_head(runs, recipe, cli, tmp_path):
    options = {"recipe": recipe, "margin": 0.5, "head_sizes": 6, "max_steps": 4, "ema_decay": 0.5}
    cli(*runs.words("unbroken", **options))
    cli(*runs.words(**options, stop_after_step=2))
    halfway, run = runs.latest()["state_dict_recipe"], runs.output_dir / "run"
    assert yaml.safe_load((run / "config.yaml").read_text())["margin"] == 0.5
    assert runs.latest()["run"]["config"]["head_sizes"] == [6]
    assert halfway["head.0.weight"].shape[0] == 6

    cli("train", "--config", run / "config.yaml")
    runs.assert_same_bits("run", "unbroken")
    assert_same_heads(runs, "run", "unbroken", rtol=0, atol=0)
    head = runs.latest()["state_dict_recipe"]
    assert not [name for name in head if torch.equal(head[name], halfway[name])]
    assert len(cli("samples", run, "--step", 1, "--json", "--allow-import", recipe)) == 12

    (tmp_path / "mine.py").unlink()  # the model is the stock one, and loads without the recipe
    cli("export", run, "--format", "open_clip", "-o", tmp_path / "export")
    torch.testing.assert_close(load_file(tmp_path / "export/recipe/parameters.safetensors"), head)
    exported = open_clip.create_model(f"local-dir:{tmp_path / 'export'}")
    torch.testing.assert_close(exported.state_dict(), runs.latest()["state_dict"])
    assert "margin: 0.5" in (tmp_path / "export/README.md").read_text()


def test_its_flag_reaches_its_loss(runs, recipe):
    """With margins beyond any difference of scores, the hinge is linear in the margin."""
    for margin in (10, 13):
        runs.train(str(margin), recipe=recipe, margin=margin, max_steps=1)
    assert runs.series("13")[1] - runs.series("10")[1] == pytest.approx(3, abs=1e-4)


def test_its_head_moves_between_fsdp_and_one_process(runs, recipe):
    options = {"recipe": recipe, "max_steps": 3, "ema_decay": 0.5, "eps": 1e-3}
    runs.train("alone", **options)
    runs.train(**options, stop_after_step=1)
    runs.finish(ranks=2, **options, fsdp=True, stop_after_step=2)
    runs.train(**options)
    assert runs.series() == pytest.approx(runs.series("alone"), rel=1e-4)
    assert_same_heads(runs, "run", "alone", rtol=1e-3, atol=1e-5)


def test_its_options_behave_like_built_in_ones(recipe):
    assert "Margin of the hinge loss (default: 0.2)" in output_of("train", "--recipe", recipe, "--help")
    assert "--margin" not in flags_in_help("train")
    words = "--recipe", recipe, "--train-data", "data"
    assert printed_options(*words)["margin"] == 0.2
    assert printed_options(*words, "--symmetric")["symmetric"] is True
    assert printed_options(*words, "--head_sizes", 3, 4)["head_sizes"] == [3, 4]
    printed = printed_options("--recipe", recipe, "--power", 2, "--weights", "a=0.5")
    assert (printed["power"], printed["weights"], printed["margin"]) == (2, {"a": 0.5}, 0.2)
    assert run_name(*words, "--margin", 0.2) == run_name(*words)
    assert run_name(*words, "--margin", 0.3) != run_name(*words)
    assert clipmill.TrainConfig(recipe=recipe, margin=0.3).margin == 0.3


def test_its_options_may_be_required_and_take_over_other_names(recipe, cli):
    words = "--recipe", recipe.replace("RECIPE", "DEMANDING"), "--train-data", "data"
    assert "--margin: Field required" in cli("train", *words, "--print-config", fails=2)
    printed = printed_options(*words, "--margin", 1, "--temperature", 2)
    assert (printed["temperature"], printed["lr"], printed["max_steps"]) == (2, 0.25, 3)
    assert printed_options(*words, "--margin", 1, "--epochs", 5)["max_steps"] is None


def test_mistakes_in_its_options_are_explained(runs, recipe, cli):
    assert "Did you mean --margin" in cli(*runs.words(recipe=recipe, margn=1), fails=2)
    assert "--margin: '-1' is wrong" in cli(*runs.words(recipe=recipe, margin=-1), fails=2)
    assert "--margin is not an option" in cli(*runs.words(margin=1), fails=2)
    assert "--dry-run is taken" in cli("train", "--recipe", recipe.replace("RECIPE", "CLASHING"), "--help", fails=2)
    assert "--alpha is taken" in cli(*runs.words(recipe=recipe.replace("RECIPE", "FOCAL")), fails=2)
    assert "--lr" in flags_in_help("train", "--recipe", "nosuch")
    with pytest.raises(clipmill.InputError, match=r"margn is not an option\. Did you mean margin"):
        runs.train(recipe=recipe, margn=1)
    with pytest.raises(ValueError, match="margin is not an option"):
        clipmill.TrainConfig(margin=1)


def test_a_changed_option_is_noticed_on_resuming(runs, recipe, logged):
    runs.train(recipe=recipe, stop_after_step=1)
    with pytest.raises(clipmill.InputError, match=r"head\.0\.weight of shape"):
        runs.train(recipe=recipe, head_sizes=[3])
    runs.train(recipe=recipe, margin=0.4, stop_after_step=2)
    assert "--margin was 0.2, and is now 0.4" in "\n".join(logged)


def test_a_frozen_copy_that_follows_the_head_resumes_exactly(runs, recipe, logged):
    runs.options |= {"recipe": recipe.replace("RECIPE", "MOMENTUM"), "max_steps": 4, "no_symmetric": True}
    runs.train("unbroken")
    runs.train(stop_after_step=2)
    runs.train()
    runs.assert_same_bits("run", "unbroken")
    assert sum("joint_loss uses a parameter directly" in line for line in logged) == 3
