"""The commands of the README and the guides, at a small size."""

import json
from pathlib import Path

import numpy as np
import open_clip.factory
import pytest
import transformers

from clipmill.recipes.shared import scenes_demo
from tests.docs.walkthrough import follow
from tests.support.published import tiny_transformers_model
from tests.support.samples import TINY_TEXT, TINY_VIT

SHORT_DEMO = {"clipmill demo": "clipmill demo --max-steps 10 --warmup 2"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scenes_demo, "TRAIN_SCENES", 600)
    monkeypatch.setattr(scenes_demo, "UNSEEN_SCENES", 120)


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_readme():
    """Its Python example is run in tests/api."""
    smaller = SHORT_DEMO | {
        "--nproc-per-node 8": "--nproc-per-node 2",
        "--model ViT-B-32": "--model logs/demo/data/model --workers 0 --precision fp32",
        "1024 --epochs 10 --warmup 20": "100 --epochs 1 --warmup 2",
    }
    follow("README.md", smaller, skip_python=True)
    assert metrics("logs/first")[-1]["samples_seen"] == 600
    assert isinstance(transformers.AutoModel.from_pretrained("my-model"), transformers.CLIPModel)


@pytest.mark.slow
def test_fine_tune(tmp_path, capsys, logged):
    model = tiny_transformers_model(tmp_path / "siglip", "siglip")
    follow("docs/guides/fine-tune.md", {"hf:google/siglip-base-patch16-224": f"{model} --workers 0"})
    hits = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    assert hits[0]["source_path"].endswith("Belmont-Mist-0.png")
    assert any("where the same image or caption is a hit" in line for line in logged)
    assert sum("loss" in line for line in metrics("logs/tiles")) > 5
    assert "eval/val_mean_recall@1" in metrics("logs/tiles")[-1]
    assert isinstance(transformers.AutoModel.from_pretrained("tile-model"), transformers.SiglipModel)


@pytest.mark.slow
def test_curate(capsys):
    follow("docs/guides/curate.md", SHORT_DEMO | {"--max-steps 300 --warmup 30": "--max-steps 2 --warmup 1"})
    assert len(np.load("all.npy")) == 600 + 500 + 100
    assert len(np.load("all-clean.npy")) == 600
    assert len(np.load("top.npy")) == pytest.approx(600, abs=2)
    assert sum(json.loads(Path("clean/sizes.json").read_text()).values()) == len(np.load("top-clean.npy"))
    assert capsys.readouterr().out.endswith(" samples in 1 shard(s)\n")
    assert "2 runs compared" in Path("compared.html").read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:'pin_memory'", "ignore:Device cuda was not available")
def test_from_open_clip(monkeypatch, logged):
    tiny = {"embed_dim": 16, "vision_cfg": TINY_VIT, "text_cfg": TINY_TEXT}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-S-32-alt", tiny)
    follow("docs/guides/from-open-clip.md", {})
    assert any("takes over from open_clip after step 4" in line for line in logged)
    assert metrics("logs/moved")[-1]["step"] == 8


@pytest.mark.slurm
@pytest.mark.minio
def test_pretrain(bucket):
    smaller = SHORT_DEMO | {
        "s3://my-bucket": bucket.url,
        "max_steps: 1200": "max_steps: 4\nworkers: 0\nprecision: fp32",
        "warmup: 50": "warmup: 1",
        "--gpus-per-node 8": "--gpus-per-node 0",
    }
    follow("docs/guides/pretrain.md", smaller)
    doctor, training = (path.read_text() for path in sorted(Path().glob("slurm-*.out"), key=lambda p: int(p.stem[6:])))
    assert "\nok " in doctor
    assert "\nfailed " not in doctor
    assert "over 2 rank(s)" in training
    assert "Finished at step 4" in training
    assert "open_clip_config.json" in bucket.keys("model/")
