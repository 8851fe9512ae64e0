import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import clipmill
from clipmill.export import transformers_format
from tests.support.published import embed, tiny_encoders, tiny_transformers_model
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, TINY_TEXT, TINY_VIT, caption, picture, tiny_model

TEXTS = [*map(caption, range(6)), "It's 12 o'clock, isn't it?"]
EVERY_FORMAT = {"open_clip": "CLIP", "transformers": "CLIPModel", "sentence-transformers": "SentenceTransformer"}
TIMM_VIT = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "token", "timm_proj": "linear"}


@pytest.mark.slow
def test_each_export_gives_our_embeddings_in_a_process_without_clipmill(runs, cli, tmp_path):
    squashed = {"force_quick_gelu": True, "force_custom_text": True, "image_resize_mode": "squash", "image_mean": 0.3}
    also = {"sentence-transformers": "SentenceTransformer"}
    cases = {
        "vit": ({}, EVERY_FORMAT),
        "forced": (squashed | {"siglip": True}, {"open_clip": "CustomTextCLIP", "transformers": "CLIPModel"}),
        "resnet": ({"model": tiny_model(tmp_path / "resnet", TINY_RESNET)}, {"open_clip": "CLIP"}),
        "timm": ({"model": tiny_model(tmp_path / "timm", TIMM_VIT), "force_image_size": 32}, {"open_clip": "CLIP"}),
        "clip": (
            {"model": tiny_transformers_model(tmp_path / "clip", "clip"), "force_image_size": 8},
            {"transformers": "CLIPModel"},
        ),
        "siglip": (
            {"model": tiny_transformers_model(tmp_path / "siglip", "siglip")},
            {"transformers": "SiglipModel"} | also,
        ),
        "dual": (tiny_encoders(tmp_path), {"transformers": "VisionTextDualEncoderModel"} | also),
    }
    root, image, expected = tmp_path / "exports", picture(0, (16, 16)), {}
    for name, (options, formats) in cases.items():
        folder = runs.train(name, max_steps=2, **options).folder
        for library, kind in formats.items():
            cli("export", folder, "--format", library, "-o", root / name / library)
            expected[name, library] = kind, embed(clipmill.load(folder), [image], TEXTS)
            assert not [path for path in (root / name / library).rglob("*") if path.suffix in (".bin", ".pt", ".pkl")]
    image.save(root / "picture.png")
    (root / "texts").write_text(json.dumps(TEXTS))
    subprocess.run([sys.executable, Path(__file__).with_name("embed_without_clipmill.py"), root], check=True)
    results = torch.load(root / "results", weights_only=True)
    assert {key: kind for key, (kind, _) in results.items()} == {key: kind for key, (kind, _) in expected.items()}
    torch.testing.assert_close(
        {k: list(v[1]) for k, v in results.items()}, {k: list(v[1]) for k, v in expected.items()}, rtol=0, atol=1e-4
    )
    for library in EVERY_FORMAT:
        again = embed(clipmill.load(root / "vit" / library), [image], TEXTS)
        torch.testing.assert_close(again, expected["vit", library][1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("vision", "text", "named"),
    [
        (TINY_RESNET, TINY_TEXT, "a ModifiedResNet image tower"),
        (TINY_CONVNEXT, TINY_TEXT, "a ConvNeXt image tower"),
        (TINY_VIT | {"pool_type": "avg"}, TINY_TEXT, "does not pool its class token"),
        (TINY_VIT | {"ls_init_value": 0.1}, TINY_TEXT, "layer scale"),
        (TINY_VIT, TINY_TEXT | {"no_causal_mask": True}, "not causal"),
    ],
)
def test_what_a_library_cannot_express_is_refused_by_name(cli, tmp_path, vision, text, named):
    model = tiny_model(tmp_path / "model", vision, text)
    assert named in cli("export", model, "--format", "transformers", "-o", tmp_path / "out", fails=2)
    assert not (tmp_path / "out").exists()


def test_an_export_that_embeds_otherwise_is_not_delivered_and_no_file_is_lost(cli, model, tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("mine")
    words = "export", model, "--format", "transformers", "-o", tmp_path
    assert "--overwrite" in cli(*words, fails=2)
    convert = transformers_format._clip_weights
    monkeypatch.setattr(transformers_format, "_clip_weights", lambda w: convert(w | {"visual.proj": -w["visual.proj"]}))
    assert "does not give this model's embeddings" in cli(*words, "--overwrite", fails=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_alpha_blends_with_the_very_weights_that_the_run_started_from(runs, cli, tmp_path, bucket):
    first = runs.train("first", max_steps=1)
    start, link = runs.latest("first")["state_dict"], runs.checkpoints("first") / "epoch_latest.pt"
    runs.train(pretrained=link, stop_after_step=2)
    words = ["export", runs.train(pretrained=link).folder, "--format", "open_clip", "--alpha", 0.25, "-o"]
    cli(*words, f"{bucket.url}/blend")
    expected = {name: 0.75 * start[name] + 0.25 * tensor for name, tensor in runs.latest()["state_dict"].items()}
    torch.testing.assert_close(load_file(bucket.download("blend", tmp_path) / "open_clip_model.safetensors"), expected)

    runs.train("first", max_steps=2)
    assert "no longer has the weights" in cli(*words, tmp_path / "moved", fails=2)
    cli(*words, tmp_path / "moved", "--pretrained", first.checkpoint)
    assert "random weights" in cli("export", first.folder, *words[2:], tmp_path / "none", fails=2)


def test_the_card_has_the_runs_settings_and_scores_and_none_of_its_places(runs, cli, classes, tmp_path):
    folder = runs.train(zeroshot_data=classes, description="```\n<b>mine", wd=0.05).folder
    cli("export", folder, "--format", "open_clip", "-o", tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "open_clip"
    settings = yaml.safe_load(card.split("````yaml")[1].split("````")[0])
    assert (settings["wd"], settings["global_batch_size"], settings["description"]) == (0.05, 12, "```\n<b>mine")
    assert f"zeroshot_top1: {round(runs.series(key='eval/zeroshot_top1')[8], 5)}" in card
    assert "samples_seen: 96" in card
    assert str(tmp_path.parent) not in card


def test_exporting_without_transformers_names_the_extra_and_writes_nothing(runs, cli, tmp_path, monkeypatch):
    folder = runs.train(max_steps=1).folder
    monkeypatch.setitem(sys.modules, "transformers", None)
    message = cli("export", folder, "--format", "transformers", "-o", tmp_path / "out", fails=2)
    assert "the transformers package is missing" in message
    assert "[transformers] extra" in message
    assert not (tmp_path / "out").exists()
