"""What users stored must open in every later release. Never regenerate these samples: add the next version's."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import clipmill
from clipmill.cli import main
from clipmill.config.resolve import resolve
from clipmill.data.samplers import ShuffleSampler
from clipmill.report.history import read_history
from clipmill.shards.index import build_index, read_index
from clipmill.shards.manifest import read_manifest
from clipmill.storage.journal import Journal
from tests.support.published import embed
from tests.support.samples import picture

VERSION_1 = Path(__file__).parent / "version-1"
EXPECTED = json.loads((VERSION_1 / "expected.json").read_text())


def test_a_stored_run_resumes_and_takes_the_steps_that_it_would_have(tmp_path):
    root = shutil.copytree(VERSION_1, tmp_path / "copy", symlinks=True)
    moved = ["--model", f"local-dir:{root}/model", "--train-data", f"{root}/shards/a::{root}/shards/b"]
    assert main(["train", "--config", f"{root}/run/config.yaml", "--output-dir", str(root), *moved]) == 0
    losses = [line["loss"] for line in Journal(root / "run" / "metrics.jsonl").entries()]
    assert losses == pytest.approx(EXPECTED["losses"], rel=1e-4)


def test_a_stored_sharded_checkpoint_resumes_and_loads(tmp_path):
    """Two ranks under FSDP wrote it, after one more step of the stored run."""
    root = shutil.copytree(VERSION_1, tmp_path / "copy", symlinks=True)
    folder = shutil.move(root / "sharded" / "step_4.pt", root / "run" / "checkpoints")
    assert clipmill.load(folder).model.logit_scale.isfinite()
    moved = ["--model", f"local-dir:{root}/model", "--train-data", f"{root}/shards/a::{root}/shards/b"]
    assert main(["train", "--config", f"{root}/run/config.yaml", "--output-dir", str(root), *moved]) == 0
    losses = [line["loss"] for line in Journal(root / "run" / "metrics.jsonl").entries()]
    assert losses[3:] == pytest.approx(EXPECTED["losses"][4:], rel=1e-4)


def test_a_stored_checkpoint_loads():
    model, _, tokenizer = clipmill.load(VERSION_1 / "run" / "checkpoints" / "step_3.pt")
    assert model.encode_text(tokenizer(["a red dog"]))[0].tolist() == pytest.approx(EXPECTED["text_features"], abs=1e-5)


def test_a_stored_index_reads(tmp_path):
    stored = read_index(VERSION_1 / "shards" / "a" / ".clipmill-index" / "00000.tar.idx")
    fresh = build_index(str(VERSION_1 / "shards" / "a" / "00000.tar"), str(tmp_path))
    assert (stored.summary.digest, stored.summary.layouts) == (fresh.summary.digest, fresh.summary.layouts)
    assert stored.entries().tolist() == fresh.entries().tolist()


def test_a_stored_manifest_reads_and_verifies(tmp_path, capsys):
    assert read_manifest(VERSION_1 / "resharded").samples == 5
    assert main(["inspect", str(VERSION_1 / "resharded"), "--index-cache", str(tmp_path), "--strict", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["decoded"] == 5


def test_the_order_and_the_default_name_that_stored_runs_rely_on():
    assert [ref.record for ref in ShuffleSampler(12_800_000, 4096, 1, 0).refs(3000, range(3))] == [
        3138599,
        3777391,
        2378723,
    ]
    assert resolve(clipmill.TrainConfig(model="ViT-B-32", train_data="/data", lr=1e-3)).name == "ViT-B-32-da1ed4ce"


def test_a_stored_transformers_model_with_adapters_loads_and_resumes(runs, tmp_path):
    root = shutil.copytree(VERSION_1, tmp_path / "copy", symlinks=True) / "adapted"
    expected = json.loads((root / "expected.json").read_text())
    features = embed(clipmill.load(root / "step_2.pt"), [picture(0, (16, 16))], ["a red dog"])
    assert torch.cat(features).flatten().tolist() == pytest.approx(expected["features"], abs=1e-5)
    options = {"model": f"hf:{root}/model", "train_data": root.parent / "shards/a", "resume": root / "step_2.pt"}
    runs.train(**options, global_batch_size=4, max_steps=4, lr=1e-2, warmup=1, lora_rank=1)
    assert list(runs.series().values()) == pytest.approx(expected["losses"], rel=1e-4)


def test_a_stored_captioner_and_its_export_load_and_resume(runs, tmp_path):
    root = shutil.copytree(VERSION_1, tmp_path / "copy", symlinks=True) / "captioner"
    expected = json.loads((root / "expected.json").read_text())
    for stored in ("step_2.pt", "export"):
        loaded = model, transform, tokenizer = clipmill.load(root / stored)
        states = embed(loaded, [picture(0, (8, 8))], ["a red dog"])[1]
        assert states[0, 3].tolist() == pytest.approx(expected["state"], abs=1e-5)
        [tokens] = model.generate(transform(picture(0, (8, 8)))[None], beam_size=2, min_length=3)
        assert tokenizer.decode(tokens) == expected["caption"]
    options = {"model": f"local-dir:{root}/model", "train_data": root.parent / "shards/a", "resume": root / "step_2.pt"}
    runs.train(**options, recipe="caption", global_batch_size=4, max_steps=4, lr=1e-2, warmup=1)
    assert list(runs.series().values()) == pytest.approx(expected["losses"], rel=1e-4)


def test_a_stored_run_with_a_parent_and_phases_resumes(tmp_path):
    """It continues the stored run of version 1, and was stopped in its second phase."""
    root = shutil.copytree(VERSION_1, tmp_path / "copy", symlinks=True)
    run = shutil.copytree(VERSION_1.with_name("version-2") / "continued", root / "continued")
    assert read_history(run, "continued").series["loss"].steps == [1, 2, 3, 4, 5]
    moved = ["--model", f"local-dir:{root}/model", "--train-data", f"{root}/shards/a::{root}/shards/b"]
    assert main(["train", "--config", f"{run}/config.yaml", "--output-dir", str(root), *moved]) == 0
    losses = [line["loss"] for line in Journal(run / "metrics.jsonl").entries()]
    assert losses == pytest.approx(json.loads((run / "expected.json").read_text())["losses"], rel=1e-4)
