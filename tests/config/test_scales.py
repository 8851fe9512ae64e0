"""DataComp's presets and command lines."""

import pickle
from pathlib import Path

import pytest

import clipmill
from clipmill.options.yaml_files import read_options
from clipmill.run.datacomp import info_pickle
from clipmill.storage.urls import Url
from tests.support.samples import pair_shards

KEYS = ("model", "batch_size", "learning_rate", "train_num_samples", "warmup", "beta2")
DATACOMP = {
    "debug": ("ViT-B-32", 1024, 1e-4, 128_000, 500, None),
    "small": ("ViT-B-32", 4096, 5e-4, 12_800_000, 500, None),
    "medium": ("ViT-B-32", 4096, 5e-4, 128_000_000, 500, None),
    "large": ("ViT-B-16", 8192, 5e-4, 1_280_000_000, 500, None),
    "xlarge": ("ViT-L-14", 90112, 1e-3, 12_800_000_000, 10000, 0.95),
}


@pytest.fixture
def plan(cli, shards, tmp_path):
    def dry_run(*words, data=("--data_dir", shards)):
        return cli("train", *data, "--output_dir", tmp_path, "--dry-run", "--json", *words)[0]

    return dry_run


@pytest.fixture
def options(cli, shards):
    return lambda *words: cli("train", "--data_dir", shards, "--print-config", "--json", *words)[0]


def test_the_presets_are_datacomps():
    assert clipmill.available_scales() == sorted([*DATACOMP, "laptop"])
    for name, numbers in DATACOMP.items():
        assert clipmill.get_scale_config(name) == dict(zip(KEYS, numbers, strict=True))
    with pytest.raises(clipmill.InputError, match="Did you mean xlarge"):
        clipmill.get_scale_config("x-large")


def test_a_preset_reaches_the_plan_whole_and_small_data_is_only_a_warning(plan, logged):
    found = plan("--scale", "xlarge", "--world-size", 1024)
    assert found["lr"] == 1e-3
    assert found["beta2"] == 0.95
    assert found["warmup"] == 10000
    assert found["loss"] == "clip"
    assert found["total_steps"] == 142_045
    assert found["rank_batch_sizes"] == [88] * 1024
    assert found["run_folder"].endswith("/xlarge_scale")
    assert any("small for --scale xlarge" in line for line in logged)
    found = plan("--scale", "small", "--world-size", 6, "--siglip")
    assert found["rank_batch_sizes"] == [683] * 4 + [682] * 2
    assert (found["total_steps"], found["loss"]) == (
        3125,
        "siglip",
    )


def test_layers_lie_in_order_and_a_users_file_may_speak_datacomps_terms(options, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "model: RN50\nbatch_size: 96\nlearning_rate: 2e-3\ntrain_num_samples: 960\nwd: 0.1"
    )
    (tmp_path / "config.yaml").write_text(f"scale: {tmp_path / 'mine.yaml'}\nwd: 0.3\nlr: 3e-3\nepochs: 2")
    found = options("--config", tmp_path / "config.yaml", "--lr", "4e-3")
    expected = {"global_batch_size": 96, "wd": 0.3, "lr": 4e-3, "epochs": 2, "total_samples": None}
    assert {key: found[key] for key in expected} == expected
    assert clipmill.get_scale_config(tmp_path / "mine.yaml")["train_num_samples"] == 960
    (tmp_path / "mine.yaml").write_text("")
    with pytest.raises(clipmill.InputError, match="is empty"):
        clipmill.get_scale_config(tmp_path / "mine.yaml")


def test_convnext_gets_its_settings_unless_they_are_given(options):
    found = options("--scale", "small", "--model", "convnext_base")
    assert found["grad_clip_norm"] == 5
    assert found["aug_cfg"]["re_prob"] == 0.35
    assert found["aug_cfg"]["scale"] == [0.33, 1]
    assert options("--scale", "small", "--model", "convnext_base", "--grad_clip_norm", 1)["grad_clip_norm"] == 1
    assert (
        options("--scale", "small")["grad_clip_norm"] is options("--model", "convnext_base")["grad_clip_norm"] is None
    )


def test_both_loggers_stay_on_and_a_url_keeps_its_slashes(options):
    found = options("--scale", "debug", "--report_to_wandb", "--report_to_tb", "--train_data", "here::s3://a b/c")
    assert found["report_to"] == ["tensorboard", "wandb"]
    assert found["train_data"].endswith("/here::s3://a b/c")


@pytest.mark.parametrize("flag", ["--data_dir", "--train_data"])
def test_weights_apply_to_either_spelling_of_the_data(plan, shards, tmp_path, flag):
    data = flag, f"{shards}::{pair_shards(tmp_path / 'more', 20, first=200)}", "--data_weights", "1::5"
    found = plan("--scale", "laptop", "--total-samples", 1280, data=data)
    assert found["source_shares"] == [0.5, 0.5]
    assert found["source_passes"] == [6.4, 32]


def test_a_datacomp_command_line_trains(cli, model, shards, tmp_path):
    (tmp_path / "tiny.yaml").write_text(
        f"model: {model}\nglobal_batch_size: 12\nlr: 1e-3\ntotal_samples: 100\nwarmup: 2"
    )
    words = ["train", "--scale", tmp_path / "tiny.yaml", "--data_dir", shards, "--output_dir", tmp_path, "--workers", 0]
    words += ["--precision", "amp", "--num_checkpoints", 4, "--seed", 1, "--accum_freq", 2, "--log_every_n_steps", 1]
    words += ["--resume", "latest", "--save_frequency", 0, "--grad_clip_norm", 1, "--use_cached_shards"]
    cli(*words, "--dataset_resampled", "--description", "a $(test)", "--wandb_project_name", "p", "--device", "cpu")
    folder = tmp_path / "tiny_scale"
    assert sorted(path.name for path in folder.glob("checkpoints/step*")) == [f"step_{n}.pt" for n in (2, 4, 6, 8)]
    assert read_options(folder / "config.yaml")["description"] == "a $(test)"
    assert pickle.loads((folder / "info.pkl").read_bytes()) == {
        "scale": "tiny",
        "checkpoint": folder / "checkpoints" / "epoch_latest.pt",
        "data_dir": Path(shards),
        "scale_config": dict(zip(KEYS, (model, 12, 1e-3, 100, 2, 0.999), strict=True)),
    }
    (tmp_path / "tiny.yaml").unlink()
    cli("train", "--config", folder / "config.yaml")
    assert "unusable" in cli(
        *words[:1], *words[3:], "--model", model, "--exp_name", "b", "--blur_field", "faces", fails=2
    )


def test_a_bucket_stays_a_bucket_in_info_pkl(bucket):
    info = pickle.loads(info_pickle(clipmill.TrainConfig(scale="small", train_data="a::s3://b"), Url(bucket.url), 1))
    assert (str(info["checkpoint"]), info["data_dir"]) == (f"{bucket.url}/checkpoints/epoch_latest.pt", "a::s3://b")
    assert info["checkpoint"].name == "epoch_latest.pt"
