import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import sentencepiece
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer
from PIL import Image

import clipmill
from clipmill.errors import InputError
from clipmill.export import onnx_format
from clipmill.export.onnx.onnx_encoder import Encoder, input_ids, pixel_values
from clipmill.export.onnx.preprocessing import settings_of
from clipmill.export.onnx.tokenizer import standalone_tokenizer
from clipmill.models.factory import build_model
from clipmill.options.model import ModelOptions
from clipmill.towers.transformers_towers import TransformersTokenizer
from tests.support.published import embed, tiny_encoders, tiny_transformers_model
from tests.support.samples import TINY_TEXT, TINY_VIT, WORDS, caption, picture, tiny_model

TEXTS = [*map(caption, range(5)), "It's 12 O'CLOCK!", ""]
PIECES = [
    *WORDS,
    *" \n\t_!.'-<>1Aé猫🙂\u2019\u201c\ufb01\uff21\u3000\x07",
    "'S",
    "'ll",
    "&amp;",
    "\u039f\u03a3 ",
    "e\u0301",
]
ANY_TEXT = st.lists(st.sampled_from(PIECES), max_size=20).map("".join)
# Runs the card's example on each export, where nothing but its four libraries can be imported.
SERVER = """
import json, pathlib, sys
sys.modules.update(dict.fromkeys(["clipmill", "torch", "open_clip", "transformers", "ftfy", "onnx"]))
folder, images, texts = json.loads(sys.argv[1])
exec(pathlib.Path(folder, "README.md").read_text().split("```python")[1].split("```")[0])
print(json.dumps([image_embeddings.tolist(), text_embeddings.tolist()]))
"""


def assert_serves(folder, loaded, tmp_path):
    images = [picture(0, (90, 41)), picture(1, (13, 30)), picture(2).convert("LA"), picture(3, (16, 16)), picture(4)]
    images[2].putalpha(100)
    (exif := Image.Exif())[0x112] = 6
    files = [str(tmp_path / f"{number}.png") for number in range(len(images))]
    for image, file in zip(images, files, strict=True):
        image.save(file, exif=exif)
    printed = subprocess.check_output([sys.executable, "-c", SERVER, json.dumps([str(folder), files, TEXTS])])
    expected = embed(loaded, list(map(Image.open, files)), TEXTS)
    torch.testing.assert_close(tuple(map(torch.tensor, json.loads(printed))), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_run_leaves_an_export_that_serves_without_torch(runs, tmp_path):
    model = tiny_model(tmp_path / "model", TINY_VIT | {"layers": 1}, TINY_TEXT | {"layers": 1})
    run = runs.train(model=model, max_steps=1, export="onnx").folder
    assert_serves(run / "export", clipmill.load(run), tmp_path)
    encoder, images = Encoder(run / "export"), [tmp_path / f"{number}.png" for number in range(5)]
    for encode, inputs in ((encoder.encode_images, list(map(str, images))), (encoder.encode_texts, TEXTS)):
        whole = encode(inputs)
        np.testing.assert_allclose(encode(iter(inputs), batch_size=2), whole, atol=1e-5, strict=True)
        np.testing.assert_allclose(encode(inputs[0]), whole[0], atol=1e-5, strict=True)
        assert encode([]).shape == (0, 16)
    assert b"site-packages" not in (run / "export" / "image.onnx").read_bytes()
    assert (run / "export" / "image.onnx").stat().st_size < 49408 * 8 * 4  # without the text tower's table
    with pytest.raises(InputError, match="is an ONNX export"):
        clipmill.load(run / "export")


@pytest.mark.slow
def test_a_dual_encoder_exports_with_its_adapters_average_and_blend(runs, cli, tmp_path):
    model = runs.train("first", max_steps=1, export="transformers", **tiny_encoders(tmp_path)).folder / "export"
    run = runs.train(model=f"hf:{model}", max_steps=3, lr=0.05, lora_rank=2, ema_decay=0.5).folder
    cli("export", run, "--format", "onnx", "--ema", "--alpha", 0.5, "-o", tmp_path / "out")
    assert_serves(tmp_path / "out", clipmill.load(run, ema=True, alpha=0.5), tmp_path)


def assert_same_tokens(tokenizer):
    converted, unescapes = standalone_tokenizer(tokenizer), not isinstance(tokenizer, TransformersTokenizer)
    converted = type(converted).from_str(converted.to_str())

    @given(ANY_TEXT)
    def check(text):
        assert input_ids([text], converted, unescapes).tolist() == tokenizer([text]).tolist()

    check()


def test_tokenizer_json_gives_the_tokens_of_open_clips_bpe():
    assert_same_tokens(SimpleTokenizer(context_length=24))


@pytest.mark.parametrize("settings", [{"clean": "canonicalize"}, {"strip_sep_token": True}])
def test_tokenizer_json_cleans_as_open_clip_does_for_a_hugging_face_tokenizer(tmp_path, settings):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "\n", *dict.fromkeys([*WORDS, *"_!.'\"&A", "fi", "##s"])]
    tokenizer = transformers.BertTokenizer({token: n for n, token in enumerate(tokens)}, do_lower_case=False)
    tokenizer.add_tokens([transformers.AddedToken("\n", normalized=False)])
    tokenizer.save_pretrained(tmp_path)
    assert_same_tokens(HFTokenizer(str(tmp_path), context_length=12, **settings))


def test_tokenizer_json_gives_the_tokens_of_siglips_sentencepiece_model(tmp_path):
    trained, captions = io.BytesIO(), map(caption, range(200))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=captions, model_writer=trained, vocab_size=34, minloglevel=2
    )
    (tmp_path / "spiece.model").write_bytes(trained.getvalue())
    assert_same_tokens(TransformersTokenizer(transformers.SiglipTokenizer(str(tmp_path / "spiece.model")), 16))


def assert_same_pixels(built):
    settings = json.loads(json.dumps(settings_of(built)))["image"]

    @given(st.integers(1, 150), st.integers(1, 150))
    def check(height, width):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
        np.testing.assert_allclose(pixel_values(image, settings), built.transform(image), atol=1e-5)

    check()


@pytest.mark.parametrize(("mode", "size"), [("shortest", 16), ("shortest", (8, 20)), ("longest", 16), ("squash", 12)])
def test_pixels_are_those_of_open_clips_transform(model, mode, size):
    assert_same_pixels(build_model(ModelOptions(model=model, image_resize_mode=mode, force_image_size=size)))


@pytest.mark.parametrize("kind", ["clip", "siglip", "convnext"])
def test_pixels_are_those_of_transformers_processors(tmp_path, kind):
    name = tiny_transformers_model(tmp_path, "siglip" if kind == "siglip" else "clip")
    built = build_model(ModelOptions(model=name))
    if kind == "convnext":
        built = replace(built, image_processor=transformers.ConvNextImageProcessor(size={"shortest_edge": 16}))
    assert_same_pixels(built)


def test_preprocessing_json_keeps_its_first_version(model):
    stored = Path(__file__).parents[1] / "stored" / "onnx-1" / "preprocessing.json"
    assert settings_of(build_model(ModelOptions(model=model))) == json.loads(stored.read_text())


def test_preprocessing_that_cannot_be_expressed_is_refused(tmp_path, model):
    built = build_model(ModelOptions(model=tiny_transformers_model(tmp_path, "siglip")))
    built.image_processor.resample = Image.Resampling.NEAREST
    with pytest.raises(InputError, match="image processor"):
        onnx_format.check(built)
    built = build_model(ModelOptions(model=model))
    built.tokenizer.reduction_fn = open_clip.tokenizer.get_reduction_mask_fn("shuffle")
    with pytest.raises(InputError, match="cannot express this model's tokenizer"):
        onnx_format.check(built)


def test_without_the_extra_a_run_stops_before_it_trains(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"\[onnx\] extra"):
        runs.train(export="onnx")
    assert not runs.lines()
