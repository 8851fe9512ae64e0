"""Weights at another image size or context length."""

import open_clip
import pytest
import timm
import torch
import transformers
from open_clip.model import resize_pos_embed, resize_text_pos_embed

import clipmill
from clipmill.errors import InputError
from clipmill.models.factory import build_model
from clipmill.models.resize import Change, resize_moments
from clipmill.options.model import ModelOptions
from tests.support.published import embed, embed_with_transformers, tiny_transformers_model
from tests.support.regions import TINY_EVA, weighted_model
from tests.support.samples import TINY_RESNET, TINY_TEXT, TINY_VIT, picture, tiny_coca, tiny_model

IMAGES, SHORT = [picture(0)], ["a red dog", "two hats"]
TINY_TIMM_VIT = {"timm_model_name": "test_vit", "timm_pool": "", "timm_proj": "linear", "image_size": 160}
TINY_SWIN = TINY_TIMM_VIT | {"timm_model_name": "swin_tiny_patch4_window7_224", "image_size": 224}
TINY_SWIN["timm_model_kwargs"] = {"embed_dim": 8, "depths": [2], "num_heads": [2]}


def build(name, **options):
    return build_model(ModelOptions(model=name, **options))


def saved(name, folder):
    torch.save(weights := build(name).model.state_dict(), folder / "w.pt")
    return weights, folder / "w.pt"


def embeddings(built, texts=SHORT):
    return embed((built.model.eval(), built.transform, built.tokenizer), IMAGES, texts)


@pytest.mark.parametrize(("vision", "size"), [(TINY_VIT, (24, 8)), (TINY_RESNET, 64)])
def test_open_clips_towers_are_resized_as_open_clip_does(tmp_path, logged, vision, size):
    weights, file = saved(name := tiny_model(tmp_path, vision), tmp_path)
    model = build(name, pretrained=file, force_image_size=size, force_context_length=40).model
    resize_pos_embed(weights, model)
    resize_text_pos_embed(weights, model)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert sum("Pass --keep-text-positions" in line for line in logged) == 1


@pytest.mark.filterwarnings("ignore::UserWarning:timm")
@pytest.mark.parametrize("vision", [TINY_TIMM_VIT, TINY_EVA, TINY_SWIN], ids=["vit", "eva", "swin"])
def test_timms_towers_are_resized_as_timm_does(tmp_path, vision):
    weights, file = saved(name := tiny_model(tmp_path, vision), tmp_path)
    expected = open_clip.create_model(name)
    expected.load_state_dict(weights)
    expected.visual.set_input_size(64)
    built = build(name, pretrained=file, force_image_size=64)
    torch.testing.assert_close(built.model.state_dict(), expected.state_dict())


def test_a_rectangle_that_was_saved_keeps_its_rows(tmp_path):
    name = weighted_model(tmp_path, TINY_VIT | {"image_size": [8, 32]})
    cells = build(name).model.visual.positional_embedding[1:].T.reshape(1, -1, 2, 8)
    expected = torch.nn.functional.interpolate(cells, (4, 4), mode="bicubic", antialias=True)
    resized = build(name, force_image_size=16).model.visual.positional_embedding
    torch.testing.assert_close(resized[1:], expected[0].flatten(1).T)


def stretched_fourfold(rows, kept):
    beyond = torch.cat([rows, 2 * rows[-1:] - rows[-2:-1]])
    steps = [torch.lerp(beyond[row], beyond[row + 1], part / 4) for row in range(kept, len(rows)) for part in range(4)]
    return torch.stack([*rows[:kept], *steps])


@pytest.mark.parametrize("kind", ["open_clip", "custom text", "transformers"])
def test_long_clips_stretch_keeps_short_captions(tmp_path, logged, kind):
    if kind == "transformers":
        name, options, table = tiny_transformers_model(tmp_path, "clip"), {}, "text_model.embeddings.position_embedding"
    else:
        name, table = weighted_model(tmp_path, text=TINY_TEXT | {"context_length": 12}), "positional_embedding"
        options = {"force_custom_text": kind == "custom text"}
    before, after = (
        build(name, **options, **sizes) for sizes in ({}, {"force_context_length": 30, "keep_text_positions": 6})
    )
    old, new = (
        next(tensor for key, tensor in each.model.state_dict().items() if table in key and "visual" not in key)
        for each in (before, after)
    )
    torch.testing.assert_close(new, stretched_fourfold(old, 6))
    torch.testing.assert_close(embeddings(after), embeddings(before))
    assert after.tokenizer(["a"]).shape == (1, 30)
    assert after.weights == name
    assert not logged
    with pytest.raises(InputError, match="leaves none of the 12 positions"):
        build(name, force_context_length=30, keep_text_positions=12)


def test_a_new_length_for_siglips_tower_is_warned_of(tmp_path, logged):
    text = TINY_TEXT | {"no_causal_mask": True, "pool_type": "last"}
    for name in (weighted_model(tmp_path / "a", text=text), tiny_transformers_model(tmp_path / "b", "siglip")):
        logged.clear()
        build(name, force_context_length=8)
        assert sum("must be trained again" in line for line in logged) == 1


@pytest.mark.slow
def test_a_checkpoint_of_transformers_is_resized_to_train_and_to_export(runs, cli, tmp_path):
    name = tiny_transformers_model(tmp_path / "clip", "clip")
    sizes = {"force_image_size": 24, "force_context_length": 30, "keep_text_positions": 6}
    first = runs.train(model=name, lr=0, max_steps=1)
    expected = embeddings(built := build(name, **sizes), texts := ["a dog " * 12])
    stock = transformers.AutoModel.from_pretrained(tmp_path / "clip")
    pooled = stock.get_image_features(built.transform(IMAGES[0])[None], interpolate_pos_encoding=True).pooler_output
    torch.testing.assert_close(expected[0], torch.nn.functional.normalize(pooled))

    second = runs.train("second", model=first.folder, lr=0, max_steps=1, **sizes)
    torch.testing.assert_close(embed(clipmill.load(second.folder), IMAGES, texts), expected)
    cli(
        "export",
        first.folder,
        "--format",
        "transformers",
        "-o",
        tmp_path / "out",
        *(f"--{k}={v}" for k, v in sizes.items()),
    )
    torch.testing.assert_close(embed_with_transformers(tmp_path / "out", IMAGES, texts), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eva", "coca"])
def test_a_run_of_open_clips_model_is_resized_to_evaluate_and_to_export(runs, cli, classes, tmp_path, kind):
    name = tiny_coca(tmp_path / "model") if kind == "coca" else tiny_model(tmp_path / "model", TINY_EVA)
    sizes = {"force_image_size": 24, "force_context_length": 30, "keep_text_positions": 6}
    run, flags = runs.train(model=name, max_steps=1), [f"--{key}={value}" for key, value in sizes.items()]
    cli("export", run.folder, "--format", "open_clip", "-o", tmp_path / "out", *flags)
    expected = embeddings(build(name, pretrained=run.checkpoint, **sizes))
    torch.testing.assert_close(embed(clipmill.load(tmp_path / "out"), IMAGES, SHORT), expected)
    common = ["--data", classes, "--workers", 0, "--precision", "fp32", "--json"]
    ours, exported = cli("eval", run.folder, *flags, *common), cli("eval", tmp_path / "out", *common)
    assert [line["metrics"] for line in ours] == [line["metrics"] for line in exported]


@timm.models.register_model
def tiny_mixer(img_size, **_):
    """Its layers are as wide as the picture has patches."""
    model = timm.models.MlpMixer(img_size=img_size, patch_size=4, num_blocks=1, embed_dim=8)
    model.default_cfg = {}
    return model


@pytest.mark.parametrize("is_large", [False, True])
def test_a_dry_run_refuses_what_cannot_be_resized(runs, cli, tmp_path, monkeypatch, is_large):
    def mixer(side):
        vision = TINY_TIMM_VIT | {"timm_model_name": "tiny_mixer", "image_size": side}
        return tiny_model(tmp_path / str(side), vision | {"timm_model_kwargs": {"img_size": side}})

    if is_large:
        monkeypatch.setattr("clipmill.run.dry_run._MOST_PARAMETERS", 1)
    _, file = saved(mixer(16), tmp_path)
    assert "cannot be resized" in cli(*runs.words(model=mixer(24), pretrained=file), "--dry-run", fails=2)
    assert "only 16 x 16" in cli(*runs.words(model=mixer(16), force_image_size=24), "--dry-run", fails=2)


def test_moments_stay_within_their_old_bounds(model):
    old, new = build(model).model, build(model, force_image_size=28, force_context_length=60).model
    moments = {
        name: {"step": torch.tensor(3.0), "exp_avg_sq": torch.rand_like(p) ** 8} for name, p in old.named_parameters()
    }
    resized = resize_moments(new, moments, old.state_dict(), Change(kept_text_positions=6))
    for name in ("positional_embedding", "visual.positional_embedding"):
        assert resized[name]["exp_avg_sq"].shape == new.get_parameter(name).shape
        assert resized[name]["exp_avg_sq"].min() >= 0
        assert resized[name]["step"] == 3
