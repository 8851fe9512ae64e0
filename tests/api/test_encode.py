"""`encode_images` and `encode_texts` of a loaded model."""

import warnings

import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import clipmill
from clipmill import InputError
from tests.support.naflex import SHAPES, tiny_siglip2
from tests.support.published import embed, embed_with_transformers, tiny_transformers_model
from tests.support.samples import caption, encode, picture

IMAGES, TEXTS = [picture(number) for number in range(5)], [caption(number) for number in range(5)]


def test_the_vectors_are_those_of_open_clip_for_every_form_of_image(model, tmp_path):
    loaded = clipmill.load(model)
    images, texts = embed(loaded, IMAGES, TEXTS)
    IMAGES[0].save(path := tmp_path / "0.png")
    IMAGES[1].save(name := str(tmp_path / "1.png"))
    forms = iter([path, name, encode(IMAGES[2]), *IMAGES[3:]])
    torch.testing.assert_close(loaded.encode_images(forms, batch_size=2), images)
    torch.testing.assert_close(loaded.encode_texts(pd.Series(TEXTS), batch_size=2), texts)
    torch.testing.assert_close(loaded.encode_images(path), images[0])
    torch.testing.assert_close(loaded.encode_texts(TEXTS[0]), texts[0])
    assert loaded.encode_texts([]).shape == (0, 16)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_the_vectors_are_those_of_transformers(kind, tmp_path):
    loaded = clipmill.load(tiny_transformers_model(tmp_path, kind))
    ours = loaded.encode_images(IMAGES), loaded.encode_texts(TEXTS)
    torch.testing.assert_close(ours, embed_with_transformers(tmp_path, IMAGES, TEXTS))


def test_a_naflex_model_takes_images_of_mixed_shapes(tmp_path):
    loaded = clipmill.load(tiny_siglip2(tmp_path))
    images = [picture(number, shape) for number, shape in enumerate(SHAPES)]
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(images, return_tensors="pt")
    pooled = transformers.AutoModel.from_pretrained(tmp_path).get_image_features(**inputs).pooler_output
    torch.testing.assert_close(loaded.encode_images(images, batch_size=4), torch.nn.functional.normalize(pooled))


def test_wrong_input_is_named(model, tmp_path):
    loaded = clipmill.load(model)
    with pytest.raises(InputError, match=r"Cannot read .*missing\.jpg"):
        loaded.encode_images([IMAGES[0], tmp_path / "missing.jpg"])
    with pytest.raises(InputError, match="was given nan"):
        loaded.encode_texts(["a dog", float("nan")])
    with pytest.raises(InputError, match="Give one column"):
        loaded.encode_texts(pd.DataFrame({"caption": TEXTS}))
    with pytest.raises(InputError, match="Give one column"):
        loaded.encode_texts({"caption": TEXTS})  # as a slice of a Hugging Face Dataset is
    with pytest.raises(InputError, match="was given nan"):
        loaded.encode_texts(float("nan"))
    with pytest.raises(InputError, match="not a NoneType"):
        loaded.encode_images(None)


def test_decoding_in_threads_keeps_the_callers_warnings_and_pixel_limit(model, monkeypatch):
    monkeypatch.setattr("clipmill.run.loaded_model.usable_cores", lambda: 8)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1234)
    loaded = clipmill.load(model)
    loaded.encode_images(IMAGES[0])
    filters = list(warnings.filters)
    loaded.encode_images([encode(picture(0, (300, 300)))] * 40, batch_size=8)
    assert Image.MAX_IMAGE_PIXELS == 1234
    assert warnings.filters == filters


def test_changed_weights_are_not_swapped_for_the_stored_ones(classes, tmp_path):
    loaded = clipmill.load(tiny_transformers_model(tmp_path, "clip"))
    loaded.model.logit_scale.data += 1
    with pytest.raises(InputError, match="weights differ"):
        clipmill.eval(loaded, classes)
