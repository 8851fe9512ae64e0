"""Which step an export holds, and what its card says of it."""

import pytest
import torch
import yaml
from safetensors.torch import load_file

from clipmill.export.base_model import base_models
from clipmill.export.card import Provenance, model_card
from clipmill.export.open_clip_format import OPEN_CLIP_FORMAT
from clipmill.options.model import ModelOptions


def assert_holds(export, checkpoint, key="state_dict"):
    expected = torch.load(checkpoint, weights_only=True)[key]
    torch.testing.assert_close(load_file(export / "open_clip_model.safetensors"), expected, rtol=0, atol=0)


def test_a_diverged_run_exports_its_best_step(runs, cli, shards, tmp_path, logged):
    options = {"val_data": shards, "val_num_samples": 24, "eval_every_steps": 1, "best_metric": "val_loss"}
    options |= {"max_steps": 4, "warmup": 0, "export": "native", "keep_checkpoints": 0}
    runs.train(**options, stop_after_step=3)
    run = runs.train(**options, lr=0.5, wd=100).folder
    losses = runs.series(key="eval/val_loss")
    best = min(range(1, 5), key=losses.get)
    assert best != 4
    assert_holds(run / "export", runs.checkpoints() / f"step_{best}.pt")

    [result] = cli("export", run, "--format", "open_clip", "-o", tmp_path / "last", "--json")
    assert result["step"] == 4
    assert any(f"The best is step {best}: pass --best" in message for message in logged)
    [result] = cli("export", run, "--format", "open_clip", "-o", tmp_path / "best", "--json", "--best")
    assert result["step"] == best
    assert_holds(tmp_path / "best", runs.checkpoints() / f"step_{best}.pt")


def test_the_average_is_exported_if_it_was_judged(runs, shards):
    options = {"val_data": shards, "val_num_samples": 24, "ema_decay": 0.5, "best_metric": "ema_val_loss"}
    run = runs.train(**options, max_steps=3, export="native").folder
    assert_holds(run / "export", runs.checkpoints() / "step_3.pt", "state_dict_ema")


def test_the_card_has_the_warmup_that_was_used_and_best_needs_a_metric(runs, cli, tmp_path):
    run = runs.train(max_steps=4, warmup=None, warmup_ratio=0.25, export="native").folder
    assert "\nwarmup: 1\n" in (run / "export" / "README.md").read_text()
    assert "--best-metric" in cli("export", run, "--format", "open_clip", "-o", tmp_path / "out", "--best", fails=2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": "hf:google/siglip2-base-patch16-224"}, "google/siglip2-base-patch16-224"),
        ({"model": "hf-hub:timm/ViT-B-16-SigLIP"}, "timm/ViT-B-16-SigLIP"),
        ({"model": "ViT-B-32", "pretrained": "laion2b_s34b_b79k"}, "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"),
        ({"model": "hf:/cache/hub/models--openai--clip-vit/snapshots/0a"}, "openai/clip-vit"),
        ({"vision_model": "facebook/dinov2-small", "text_model": "gpt2"}, ["facebook/dinov2-small", "gpt2"]),
        ({"model": "hf:/home/me/clip"}, None),
        ({"model": "hf:org/clip", "pretrained": "runs/mine.pt"}, None),
        ({"model": "ViT-B-32"}, None),
    ],
)
def test_the_card_names_published_base_models(options, expected):
    card = model_card(Provenance("run", base_models=base_models(ModelOptions(**options))), OPEN_CLIP_FORMAT)
    assert yaml.safe_load(card.split("---")[1]).get("base_model") == expected
