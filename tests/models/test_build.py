import os

import open_clip
import pytest
import torch
from safetensors.torch import save_file

import clipmill
from clipmill.errors import InputError
from clipmill.models.factory import build_model
from clipmill.options.model import ModelOptions
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, TINY_TEXT, TINY_VIT, picture, tiny_model, word_tokenizer


def build(name, **options):
    return build_model(ModelOptions(model=name, **options))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("form", ["bare.pt", "wrapped.pt", "bare.safetensors"])
def test_weights_load_whatever_wrapped_them(model, tmp_path, prefix, form):
    weights = build(model).model.state_dict()
    renamed = {prefix + name: tensor for name, tensor in weights.items()}
    save = save_file if form.endswith("safetensors") else torch.save
    save({"epoch": 3, "state_dict": renamed} if form == "wrapped.pt" else renamed, tmp_path / form)
    torch.testing.assert_close(build(model, pretrained=tmp_path / form).model.state_dict(), weights, rtol=0, atol=0)


def test_a_local_folder_brings_its_weights_and_forced_sizes_resize_them(tmp_path):
    name = tiny_model(tmp_path)
    original = build(name)
    save_file(original.model.state_dict(), tmp_path / "open_clip_model.safetensors")
    resized = build(name, force_image_size=32, force_context_length=10)
    assert (original.weights, resized.weights) == (None, name)
    assert torch.equal(resized.model.visual.proj, original.model.visual.proj)
    assert resized.preprocess["size"] == [32, 32]
    assert resized.tokenizer(["a"]).shape == (1, 10)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_that_runs_code_is_refused(runs, tmp_path):
    torch.save({"state_dict": Payload(tmp_path / "ran")}, tmp_path / "w.pt")
    for option in ("pretrained", "resume"):
        with pytest.raises(InputError, match="pickles can run code"):
            runs.train(**{option: tmp_path / "w.pt"})
    assert not (tmp_path / "ran").exists()


def test_wrong_models_and_weights_are_named(model, tmp_path):
    torch.save(build(tiny_model(tmp_path, TINY_VIT | {"width": 48})).model.state_dict(), tmp_path / "wide.pt")
    torch.save(build_model(ModelOptions(model=model), siglip=True).model.state_dict(), tmp_path / "siglip.pt")
    for name, options, expected in [
        ("vit-b32", {}, "Did you mean ViT-B-32?"),
        ("local-dir:/nowhere", {}, "Cannot create the model local-dir:/nowhere"),
        ("CLAP-HTSAT-tiny", {}, "lacks support for clap"),
        ("ViT-B-32", {"pretrained": "laion9b"}, "Its tags: openai"),
        (model, {"pretrained": tmp_path / "absent.pt"}, "no file of weights"),
        (model, {"pretrained": tmp_path / "wide.pt"}, "size mismatch"),
        (model, {"pretrained": tmp_path / "siglip.pt"}, "Pass --siglip"),
        (model, {"pretrained_image": True}, "needs a timm image tower"),
    ]:
        with pytest.raises(InputError, match=expected):
            build(name, **options)


def bert_text(folder):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=word_tokenizer(folder), **sizes)).save_pretrained(folder / "bert")
    return {"hf_model_name": str(folder / "bert"), "hf_tokenizer_name": "words", "context_length": 12}


TIMM_VIT = {"timm_model_name": "test_vit", "timm_pool": "", "timm_proj": "linear", "image_size": 160}


@pytest.mark.parametrize(
    ("vision", "text", "settings", "options"),
    [
        (TINY_RESNET, TINY_TEXT, {}, {"force_quick_gelu": True, "image_mean": 0.1, "image_resize_mode": "squash"}),
        (TINY_CONVNEXT, TINY_TEXT, {}, {"siglip": True, "grad_checkpointing": True, "force_custom_text": True}),
        (TIMM_VIT, TINY_TEXT, {"init_logit_bias": -10}, {"force_image_size": 32}),
        (TINY_VIT, bert_text, {}, {"image_interpolation": "bilinear"}),
    ],
    ids=["resnet", "convnext", "timm vit with an unused bias", "bert"],
)
@pytest.mark.slow
def test_any_tower_trains_on_two_ranks_and_loads_from_its_checkpoint(runs, tmp_path, vision, text, settings, options):
    folder = tmp_path / "model"
    name = tiny_model(folder, vision, text(folder) if callable(text) else text, **settings)
    runs.finish(ranks=2, model=name, max_steps=3, accum_freq=2, **options)

    torch.manual_seed(0)
    forced = ModelOptions(model=name, **{k: v for k, v in options.items() if k in ModelOptions.model_fields})
    stock = build_model(forced, siglip=options.get("siglip", False))
    start = {key: parameter.detach().clone() for key, parameter in stock.model.named_parameters()}
    open_clip.load_checkpoint(stock.model.eval(), str(runs.checkpoints() / "epoch_latest.pt"))
    unchanged = [key for key, parameter in stock.model.named_parameters() if torch.equal(parameter, start[key])]
    assert unchanged == (["logit_bias"] if settings else [])

    for path in folder.glob("*.json"):  # the checkpoint alone must do
        path.unlink()
    model, transform, tokenizer = clipmill.load(runs.output_dir / "run")
    reference = open_clip.transform.image_transform_v2(open_clip.transform.PreprocessCfg(**stock.preprocess), False)
    with torch.no_grad():
        ours = model(transform(picture(1))[None], tokenizer(["a red dog"]))
        torch.testing.assert_close(ours, stock.model(reference(picture(1))[None], stock.tokenizer(["a red dog"])))
