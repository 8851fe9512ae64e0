import pytest
import torch
import transformers
from PIL import Image

import clipmill
from clipmill.data.loader import read_rows
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.towers import transformers_towers
from tests.support.gradients import assembled, assert_same_gradients, engine_gradients
from tests.support.published import embed, embed_with_transformers, tiny_transformers_model
from tests.support.samples import caption, picture

KINDS = pytest.mark.parametrize("kind", ["chinese_clip", "metaclip_2", "altclip"])


@KINDS
def test_loss_and_gradients_are_transformers_own(runs, tmp_path, kind):
    options = runs.options | {"model": tiny_transformers_model(tmp_path, kind), "accum_freq": 2}
    _, _, loader = assembled(options, World(torch.device("cpu")))
    rows = [row for row, _ in read_rows(loader.source, loader.sampler, 0, range(12), loader.transform.sample)]
    model = transformers.AutoModel.from_pretrained(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    inputs = processor(text=[text for _, text, _ in rows], padding=True, truncation=True, return_tensors="pt")
    crops = [Image.fromarray(crop.numpy()) for crop, _, _ in rows]
    pixels = processor.image_processor(crops, do_resize=False, do_center_crop=False, return_tensors="pt")
    loss = model(**inputs, **pixels, return_loss=True).loss
    loss.backward()
    # Softmax ignores a key's bias, so that gradient is rounding alone.
    expected = {name: p.grad for name, p in model.named_parameters() if not name.endswith(("k_proj.bias", "key.bias"))}
    [(ours, gradients, summary)] = engine_gradients([options])
    assert_same_gradients((ours, {name: gradients[name] for name in expected}), (loss.item(), expected), 1e-4)
    assert (summary["image tower"], summary["text tower"]) == ("fast", "fast")


@KINDS
def test_a_run_exports_to_the_models_own_class(runs, tmp_path, kind):
    run = runs.train(model=tiny_transformers_model(tmp_path / kind, kind), max_steps=1, export="native").folder
    images, texts = [picture(0)], [caption(n) for n in range(4)]
    expected = embed(clipmill.load(run), images, texts)
    torch.testing.assert_close(embed_with_transformers(run / "export", images, texts), expected)
    assert transformers.AutoConfig.from_pretrained(run / "export").model_type == kind


@pytest.mark.parametrize(("kind", "named"), [("align", "has no visual_projection"), ("groupvit", "not linear")])
def test_another_layout_is_refused_by_what_differs(tmp_path, kind, named):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=named):
        clipmill.load(f"hf:{tmp_path}")


def test_a_model_that_we_would_pool_otherwise_is_refused(tmp_path, monkeypatch):
    name, pooled = tiny_transformers_model(tmp_path, "chinese_clip"), transformers_towers._pooled
    monkeypatch.setattr(transformers_towers, "_pooled", lambda outputs, mask, *_: pooled(outputs, mask))
    with pytest.raises(InputError, match="text embeddings would differ"):
        clipmill.load(name)
