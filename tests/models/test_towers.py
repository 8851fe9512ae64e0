import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clipmill.models.factory import build_model
from clipmill.options.model import ModelOptions
from clipmill.towers import fast_open_clip
from clipmill.towers.adapters import StockTower
from clipmill.towers.dual_encoder import Towers
from clipmill.towers.text_batches import pack_captions
from tests.support.gradients import relative_error
from tests.support.samples import TINY_RESNET, TINY_TEXT, TINY_VIT, caption, tiny_model


def padded(lengths, context=20):
    tokens = torch.zeros(len(lengths), context, dtype=torch.int64)
    for row, length in enumerate(lengths):
        tokens[row, :length] = torch.arange(length) + 100 * row + 1
    return tokens


def towers_of(folder, vision=None, text=None, fast=True, **settings):
    torch.manual_seed(0)
    name = tiny_model(folder, TINY_VIT | (vision or {}), TINY_TEXT | (text or {}), **settings)
    built = build_model(ModelOptions(model=name))
    return Towers(built.model, built.preprocess, built.tokenizer, fast=fast), built


@given(st.lists(st.integers(1, 20), min_size=1, max_size=80))
def test_packing_keeps_every_caption_whole_and_in_one_row(lengths):
    tokens = padded(lengths)
    packed = pack_captions(tokens, None)
    for row, (length, last) in enumerate(zip(lengths, packed["pooled"].tolist(), strict=True)):
        own = slice(last - length + 1, last + 1)
        assert own.start // 20 == last // 20
        assert torch.equal(packed["tokens"].flatten()[own], tokens[row, :length])
        assert packed["positions"].flatten()[own].tolist() == list(range(length))
    assert packed["tokens"].count_nonzero() == sum(lengths)
    assert len(packed["tokens"]) <= len(lengths)


def test_repeated_captions_share_a_pass_and_keep_their_gradients(tmp_path):
    fast, built = towers_of(tmp_path)
    tokens = built.tokenizer([f"a photo of {number % 3}" for number in range(12)])
    packed, weights = pack_captions(tokens, None), torch.randn(12, built.model.embed_dim)
    assert packed["tokens"].count_nonzero() == tokens[:3].count_nonzero()
    routes = fast.encode_text(packed), built.model.encode_text(tokens, normalize=True)
    table = built.model.token_embedding.weight
    torch.testing.assert_close(*(torch.autograd.grad(each, table, weights) for each in routes), atol=1e-4, rtol=1e-4)


def test_packing_wastes_little_and_settles_on_a_few_shapes():
    torch.manual_seed(0)
    batches = [(torch.randn(512) * 0.6 + 2.7).exp().clamp(3, 77).long().tolist() for _ in range(30)]
    rows = [len(pack_captions(padded(lengths, 77), None)["tokens"]) for lengths in batches]
    assert sum(map(sum, batches)) > 0.95 * 77 * sum(rows)
    assert len(set(rows)) <= 6


@pytest.mark.parametrize(
    ("vision", "text", "settings", "stock"),
    [
        ({}, {}, {"quick_gelu": True}, ""),
        (
            {"ls_init_value": 0.3, "no_ln_pre": True},
            {"ls_init_value": 0.3, "proj_bias": True},
            {"custom_text": True},
            "",
        ),
        ({"pool_type": "avg", "final_ln_after_pool": True}, {"pool_type": "eos", "eos_id": 49407}, {}, ""),
        ({"image_size": [18, 13], "patch_dropout": 0.5}, {"width": 16, "proj_type": "none"}, {}, ""),
        ({"pos_embed_type": "sin_cos_2d"}, {"no_causal_mask": True, "pool_type": "last"}, {}, ""),
        ({"qk_norm": True}, {"pool_type": "last"}, {"custom_text": True}, ""),
        (TINY_RESNET, {}, {}, "image"),
        (
            {"attentional_pool": True, "attn_pooler_queries": 2},
            {"embed_cls": True},
            {"custom_text": True},
            "",
        ),
    ],
)
def test_the_fast_route_is_taken_exactly_where_it_is_exact(tmp_path, vision, text, settings, stock):
    results = []
    for fast in (False, True):
        towers, built = towers_of(tmp_path, vision, text, fast, **settings)
        images = torch.randint(0, 256, (9, *built.preprocess["size"], 3), dtype=torch.uint8)
        tokens = built.tokenizer(["", "before <end_of_text> after", *map(caption, range(7))])
        features = torch.cat([towers.encode_images(images), towers.encode_text(towers.text.collate(tokens))])
        (features * torch.randn(features.shape)).sum().backward()
        results.append([features.detach(), *(p.grad for p in built.model.parameters() if p.grad is not None)])
    assert [name for name, route in towers.routes.items() if route != "fast"] == stock.split()
    assert (
        max(relative_error(ours, theirs) for theirs, ours in zip(*results, strict=True) if theirs.norm() > 1e-5) < 1e-5
    )


def test_a_fast_route_that_disagrees_with_the_stock_one_steps_aside(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_open_clip, "own_caption_mask", lambda *_: None)
    towers, _ = towers_of(tmp_path)
    assert towers.routes["image"] == "fast"
    assert "differs" in towers.routes["text"]
    assert isinstance(towers.text, StockTower)
