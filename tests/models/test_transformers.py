import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

import clipmill
from clipmill.data.loader import read_rows
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.models.factory import build_model
from clipmill.options.model import ModelOptions
from tests.support.gradients import assembled, assert_same_gradients, engine_gradients
from tests.support.processes import on_ranks
from tests.support.published import embed, embed_with_transformers, tiny_encoders, tiny_transformers_model
from tests.support.samples import caption, picture

IMAGES, TEXTS = [picture(n) for n in range(3)], [caption(n) for n in range(8)]
PLACES = "vision_model", "text_model"
KINDS = pytest.mark.parametrize("kind", ["clip", "siglip"])


@KINDS
def test_embeddings_are_transformers_own_from_the_folder_and_from_a_checkpoint_alone(runs, tmp_path, kind):
    name = tiny_transformers_model(tmp_path / kind, kind)
    expected = embed_with_transformers(tmp_path / kind, IMAGES, TEXTS)
    torch.testing.assert_close(embed(clipmill.load(name), IMAGES, TEXTS), expected)
    result = runs.train(model=name, lr=0, max_steps=1)
    shutil.rmtree(tmp_path / kind)
    torch.testing.assert_close(embed(clipmill.load(result.checkpoint), IMAGES, TEXTS), expected)


@KINDS
def test_loss_and_gradients_are_transformers_own(runs, tmp_path, kind):
    options = runs.options | {"model": tiny_transformers_model(tmp_path, kind), "global_batch_size": 13}
    _, _, loader = assembled(options, World(torch.device("cpu")))
    rows = [row for row, _ in read_rows(loader.source, loader.sampler, 0, range(13), loader.transform.sample)]
    model, processor = (
        transformers.AutoModel.from_pretrained(tmp_path),
        transformers.AutoProcessor.from_pretrained(tmp_path),
    )
    inputs = processor(text=[text for _, text, _ in rows], padding="max_length", truncation=True, return_tensors="pt")
    crops = [Image.fromarray(crop.numpy()) for crop, _, _ in rows]
    pixels = processor.image_processor(crops, do_resize=False, do_center_crop=False, return_tensors="pt")
    loss = model(**inputs, **pixels, return_loss=True).loss
    loss.backward()
    # Softmax ignores a key's bias, so that gradient is rounding alone.
    expected = {name: p.grad for name, p in model.named_parameters() if "k_proj.bias" not in name}
    cases = [options | {"accum_freq": 2, "grad_checkpointing": True}, options | {"fsdp": True}]
    for ours, gradients, _ in on_ranks(2, engine_gradients, cases)[0]:
        assert_same_gradients((ours, {name: gradients[name] for name in expected}), (loss.item(), expected), 1e-4)


def test_a_forced_size_interpolates_positions_as_transformers_does(tmp_path):
    built = build_model(ModelOptions(model=tiny_transformers_model(tmp_path, "clip"), force_image_size=24))
    pixels = built.transform(picture(0))[None]
    expected = transformers.AutoModel.from_pretrained(tmp_path).get_image_features(
        pixels, interpolate_pos_encoding=True
    )
    assert pixels.shape[2:] == (24, 24)
    torch.testing.assert_close(built.model.encode_image(pixels), expected.pooler_output)


def test_a_sentence_transformers_folder_loads(tmp_path):
    tiny_transformers_model(tmp_path / "0_CLIPModel", "clip")
    modules = [{"idx": 0, "name": "0", "path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    expected = embed_with_transformers(tmp_path / "0_CLIPModel", IMAGES, TEXTS)
    torch.testing.assert_close(embed(clipmill.load(f"hf:{tmp_path}"), IMAGES, TEXTS), expected)


def joined(folder, *kinds, **options):
    places = tiny_encoders(folder, *kinds) if kinds else {name: folder / name[:-6] for name in PLACES}
    return build_model(ModelOptions(**{name: str(places[name]) for name in PLACES}, **options))


def test_an_encoder_without_weights_leaves_the_other_its_own(tmp_path, logged):
    expected = joined(tmp_path, "bert", "vit").model.vision_model.state_dict()
    (tmp_path / "text/model.safetensors").unlink()
    torch.testing.assert_close(joined(tmp_path).model.vision_model.state_dict(), expected)
    assert any("text has no weights" in line for line in logged)
    (tmp_path / "vision/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="git lfs pull"):
        joined(tmp_path)


def test_a_masked_autoencoder_sees_every_patch_and_roberta_keeps_to_its_positions(tmp_path):
    built = joined(tmp_path, "roberta", "vit_mae", force_context_length=39)
    loaded = built.model.eval(), built.transform, built.tokenizer
    torch.testing.assert_close(*(embed(loaded, IMAGES, ["a " * 99]) for _ in range(2)))
    with pytest.raises(InputError, match="only 39 positions"):
        joined(tmp_path, force_context_length=40)


def test_wrong_models_are_named(tmp_path):
    name = tiny_transformers_model(tmp_path / "clip", "clip")
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    for options, expected in [
        ({"model": f"hf:{tmp_path}/bert"}, "is a bert model.*--text-model"),
        ({"model": f"hf:{tmp_path}/absent"}, "no model folder"),
        ({"model": f"hf:{tmp_path}"}, "no config.json"),
        ({"model": name, "force_patch_dropout": 0.5}, "--force-patch-dropout applies only"),
        ({"model": name, "force_context_length": 13}, "only 12 positions"),
        ({"model": name, "projection_dim": 4}, "--projection-dim is for joined"),
    ]:
        with pytest.raises(InputError, match=expected):
            build_model(ModelOptions(**options))
    config = json.loads((tmp_path / "clip/config.json").read_text())
    config["text_config"]["num_hidden_layers"] += 1
    (tmp_path / "clip/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="lacks these weights"):
        clipmill.load(name)
