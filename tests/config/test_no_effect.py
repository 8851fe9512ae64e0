"""Options that do nothing are noted, and a dry run says all that training would."""

import logging
import re

import pytest

from clipmill.terminal import log
from tests.support.published import tiny_encoders
from tests.support.samples import picture, tiny_model


def noted(messages):
    return {found[1] for message in messages if (found := re.match(r"note: --(\S+) has no effect", message))}


@pytest.fixture
def table(tmp_path):
    for number in range(4):
        picture(number).save(tmp_path / f"{number}.png")
    (tmp_path / "pairs.csv").write_text("image,caption\n" + "".join(f"{n}.png,dog {n}\n" for n in range(4)))
    return tmp_path / "pairs.csv"


def test_each_idle_option_is_noted_once(runs, cli, logged, tmp_path):
    idle = {
        "caption-template": "a {c}",
        "csv-caption-key": "title",
        "data-root": tmp_path,
        "template": "the {c}",
        "val-num-samples": 5,
        "eval-every-steps": 2,
        "torchcompile-mode": "default",
        "lr-cooldown-end": 1e-6,
        "section-field": "part",
        "fast": True,
        "wandb-notes": "x",
        "use-bn-sync": True,
        "cooldown-steps": 2,
        "lanes": 3,
        "shard-cache": tmp_path,
        "shard-cache-gb": 3,
        "kept-graphs": 2,
    }
    cli(*runs.words(opt="adamw", **idle), "--dry-run")
    assert noted(logged) == set(idle)
    assert sum("has no effect" in message for message in logged) == len(idle)


def test_notes_follow_the_data_and_the_recipe(runs, cli, logged, table, classes, shards):
    def notes(**options):
        logged.clear()
        cli(*runs.words(**options), "--dry-run")
        return noted(logged)

    assert notes(train_data=table, text_key="cap", csv_caption_key="caption") == {"text-key"}
    assert notes(train_data=f"{table}::{shards}", text_key="cap;txt", csv_caption_key="caption") == set()
    evaluated = {"val_data": table, "zeroshot_data": classes, "template": "the {c}", "eval_every_steps": 2}
    assert notes(**evaluated, val_num_samples=3, csv_caption_key="caption", fast=True) == set()
    assert notes(stream=True, lanes=3, shard_cache_gb=3) == set()
    assert notes(kept_graphs=2, accum_freq=2, scaled_decoding=True) == set()
    assert notes(train_data=table, scaled_decoding=True) == {"scaled-decoding"}
    assert notes(force_image_size=32, scaled_decoding=True) == {"scaled-decoding"}
    assert notes(recipe="supcon", train_data=classes, siglip=True, section_field="part") == {"siglip"}


def test_presets_and_a_runs_own_options_give_no_notes(runs, cli, logged, tmp_path, classes):
    (tmp_path / "preset.yaml").write_text("warmup: 7\nwandb_project_name: ours\neval_every_steps: 4\ndata_root: here\n")
    for name, options in (
        ("preset", {"scale": tmp_path / "preset.yaml"}),
        ("recipe", {"recipe": "supcon", "train_data": classes}),
    ):
        run = runs.train(name, **options, warmup=None, skip_scheduler=True, stop_after_step=1).folder
        cli("train", "--config", run / "config.yaml", "--dry-run")
        assert noted(logged) == set()
    cli("train", "--config", run / "config.yaml", "--dry-run", "--eval-every-steps", 3)
    assert noted(logged) == {"eval-every-steps"}


def unwise_options(case, tmp_path):
    if case == "logit bias":
        return {"model": tiny_model(tmp_path / "biased", init_logit_bias=-10)}
    if case == "has no weights":
        options = tiny_encoders(tmp_path)
        (tmp_path / "text" / "model.safetensors").unlink()
        return options
    return {
        "no negatives": {"global_batch_size": None, "batch_size": 1},
        "Both towers are frozen": {"lock_image": True, "lock_text": True},
        "re_prob: no effect without use_timm": {"aug_cfg": "re_prob=0.5"},
        "captions are cut": {"recipe": "caption", "force_context_length": 4},
    }[case]


@pytest.mark.parametrize(
    "case",
    [
        *("logit bias", "has no weights", "no negatives", "Both towers are frozen"),
        *("re_prob: no effect without use_timm", "captions are cut"),
    ],
)
def test_a_dry_run_warns_as_training_does(runs, cli, tmp_path, case, monkeypatch):
    words, warnings = runs.words(max_steps=2, **unwise_options(case, tmp_path)), []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    cli(*words, "--dry-run")
    foreseen = warnings.copy()
    warnings.clear()
    cli(*words)
    assert sum(case in warning for warning in foreseen) == 1
    assert foreseen == warnings


@pytest.mark.parametrize("options", [{}, {"stream": True}])
def test_a_dry_run_reads_samples(runs, cli, options):
    assert "nosuch" in cli(*runs.words(blur_field="nosuch", **options), "--dry-run", fails=2)


def test_a_dry_run_reads_the_first_samples_of_remote_shards(runs, cli, bucket, shards):
    bucket.upload(shards, "pairs")
    words = runs.words(train_data=f"s3://{bucket.name}/pairs/*.tar", blur_field="nosuch", stream=True)
    assert "nosuch" in cli(*words, "--dry-run", fails=2)


def test_a_dry_run_reads_each_source(runs, cli, table, shards):
    for file in table.parent.glob("*.png"):
        file.write_bytes(file.read_bytes()[:50])
    assert f"tried of {table} is usable" in cli(*runs.words(train_data=f"{shards}::{table}"), "--dry-run", fails=2)
    assert "tried of pairs.csv is usable" in cli(*runs.words(val_data=table), "--dry-run", fails=2)


def test_a_batch_of_a_billion_is_planned(runs, cli, logged):
    [plan] = cli(*runs.words(global_batch_size="1e9"), "--dry-run", "--json")
    assert plan["global_batch_size"] == 10**9
    assert any("may not fit in memory" in message for message in logged)


def test_evaluation_data_alone_is_sent_to_eval(cli, shards):
    assert f"clipmill eval MODEL --data {shards}" in cli("train", "--val-data", shards, fails=2)
