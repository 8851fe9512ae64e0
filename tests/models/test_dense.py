"""Dense features against the stock modules, and pooling against plain means."""

import open_clip
import pytest
import torch
import torch.nn.functional as F

import clipmill
from clipmill.towers.dense import dense_tower
from clipmill.towers.roi_pool import select_cells
from tests.support.published import tiny_transformers_model
from tests.support.regions import TINY_EVA, weighted_model
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, TINY_VIT, picture, tiny_model


def eva(**settings):
    return TINY_EVA | {"timm_model_kwargs": TINY_EVA["timm_model_kwargs"] | settings}


TRANSFORMERS = {
    "native": TINY_VIT,
    "layer scale": TINY_VIT | {"ls_init_value": 0.5, "no_ln_pre": True, "pool_type": "avg"},
    "custom block": TINY_VIT | {"scale_heads": True, "scale_attn_inner": True, "scale_attn": True, "qk_norm": True},
    "eva02": TINY_EVA,
    "fused eva": eva(qkv_fused=True, init_values=0.5),
}


def create(folder, vision):
    """With every parameter disturbed, so that no zero bias or unit scale hides a missing term."""
    torch.manual_seed(0)
    model = open_clip.create_model(tiny_model(folder, vision), load_weights=False).eval().requires_grad_(False)
    for parameter in model.visual.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model


def rows_of(cells):
    return cells.flatten(2).transpose(1, 2)


def stock_cells(model, images, last_block):
    """The stock forward, with `last_block` in place of that block's own call."""
    visual = model.visual
    trunk = getattr(visual, "trunk", None)
    block = trunk.blocks[-1] if trunk else visual.transformer.resblocks[-1]
    own, block.forward = block.forward, lambda tokens, **_: last_block(own, tokens)
    if trunk:
        return F.normalize(trunk.head(trunk.forward_features(images)[:, 1:]), dim=-1)
    return F.normalize(visual.ln_post(visual.transformer(visual._embeds(images)))[:, 1:] @ visual.proj, dim=-1)


def each_token_alone(block, tokens):
    return block(tokens.flatten(0, 1)[:, None]).view_as(tokens)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_the_last_block_is_the_stock_one_on_sequences_of_one_token(tmp_path, kind):
    model, images = create(tmp_path, TRANSFORMERS[kind]), torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(rows_of(dense_tower(model)(images)), stock_cells(model, images, each_token_alone))


def test_the_last_block_is_the_stock_one_under_a_diagonal_mask(tmp_path):
    model, images = create(tmp_path, TINY_VIT), torch.randn(2, 3, 16, 16)
    ours = rows_of(dense_tower(model)(images))
    theirs = stock_cells(model, images, lambda block, tokens: block(tokens, attn_mask=torch.eye(17, dtype=torch.bool)))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ["native", "eva02"])
def test_another_resolution_equals_a_stock_model_of_that_size_with_resized_positions(tmp_path, kind):
    model, images = create(tmp_path, TRANSFORMERS[kind]), torch.randn(2, 3, 12, 28)
    larger = create(tmp_path, eva(img_size=[12, 28]) if kind == "eva02" else TINY_VIT | {"image_size": [12, 28]})
    weights, key = model.state_dict(), "visual.trunk.pos_embed" if kind == "eva02" else "visual.positional_embedding"
    table = weights[key].view(17, 32)
    planes = F.interpolate(table[1:].view(1, 4, 4, 32).permute(0, 3, 1, 2), (3, 7), mode="bicubic")
    weights[key] = torch.cat([table[:1], rows_of(planes)[0]]).view_as(larger.state_dict()[key])
    larger.load_state_dict(weights)
    cells = dense_tower(model)(images)
    assert cells.shape == (2, 16, 3, 7)
    torch.testing.assert_close(rows_of(cells), stock_cells(larger, images, each_token_alone))


def test_dynamic_eva02_equals_static_at_the_native_size(tmp_path):
    static, dynamic = create(tmp_path, TINY_EVA), create(tmp_path, eva(dynamic_img_size=True))
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(dense_tower(dynamic)(images), dense_tower(static)(images))
    torch.testing.assert_close(rows_of(dense_tower(static)(images)), stock_cells(dynamic, images, each_token_alone))


def test_a_convnext_with_one_cell_gives_its_pooled_embedding(tmp_path):
    model, images = create(tmp_path, TINY_CONVNEXT), torch.randn(2, 3, 32, 32)
    tower = dense_tower(model)
    torch.testing.assert_close(tower(images)[..., 0, 0], model.encode_image(images, normalize=True))
    wide = torch.randn(2, 3, 64, 96)
    one_cell = model.visual.trunk.forward_features(wide)[..., 1:2, 2:3]
    expected = F.normalize(model.visual.head(model.visual.trunk.forward_head(one_cell)), dim=-1)
    torch.testing.assert_close(tower(wide)[..., 1, 2], expected)


def test_a_resnet_with_zero_queries_pools_the_mean_of_its_projected_tokens(tmp_path):
    model, images = create(tmp_path, TINY_RESNET | {"image_size": 64}), torch.randn(2, 3, 64, 64)
    pool, tower, seen = model.visual.attnpool, dense_tower(model), []
    pool.q_proj.weight.zero_()
    pool.q_proj.bias.zero_()
    pool.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    pooled = model.encode_image(images)
    first = pool.c_proj(pool.v_proj(seen[0].mean((2, 3)) + pool.positional_embedding[0]))
    cells = tower._cells(images, (2, 2))
    torch.testing.assert_close((first + cells.sum(1)) / 5, pooled, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(rows_of(tower(images)), F.normalize(cells, dim=-1))
    assert tower(torch.randn(1, 3, 96, 32)).shape == (1, 16, 3, 1)


def test_a_box_along_cell_edges_and_its_mask_give_the_mean_of_those_cells(tmp_path):
    tower = dense_tower(create(tmp_path, TINY_VIT))
    cells, mask = tower(torch.randn(3, 3, 24, 32)), torch.zeros(2, 24, 32, dtype=torch.bool)
    mask[0, 4:12, 8:28] = True
    expected = F.normalize(cells[2, :, 1:3, 2:7].mean((1, 2)), dim=0)
    boxes = [torch.zeros(0, 4), torch.tensor([[0, 0, 4, 4]]), torch.tensor([[8, 4, 28, 12]])]
    torch.testing.assert_close(tower.pool_boxes(cells, boxes), torch.stack([cells[1, :, 0, 0], expected]))
    torch.testing.assert_close(
        tower.pool_masks(cells, [mask[:0], mask[:0], mask]), torch.stack([expected, 0 * expected])
    )


def test_a_mask_is_fitted_into_the_top_left_and_does_not_spread():
    mask = torch.zeros(40, 80, dtype=torch.bool)
    mask[10:30, 50:80] = True
    expected = torch.zeros(8, 8, dtype=torch.bool)
    expected[1:3, 5:8] = True
    assert torch.equal(select_cells(mask, (8, 8)), expected)


@pytest.mark.parametrize("kind", ["native", "eva02"])
def test_recomputing_gives_the_same_gradients_and_unused_parts_get_none(tmp_path, kind):
    model, images, found = create(tmp_path, TRANSFORMERS[kind]).requires_grad_(), torch.randn(2, 3, 20, 20), []
    tower = dense_tower(model)
    for recompute in (False, True):
        model.set_grad_checkpointing(recompute)
        found.append(torch.autograd.grad(tower(images).sum(), list(tower.parameters()), allow_unused=True))
    torch.testing.assert_close(*found)
    without = {parameter for parameter, grad in zip(tower.parameters(), found[0], strict=True) if grad is None}
    assert without == {parameter for part in tower.unused() for parameter in part.parameters()}


def test_load_offers_dense_features(tmp_path):
    loaded = clipmill.load(weighted_model(tmp_path))
    dense, image = loaded.dense(), picture(0, (60, 30))
    canvas, scale = dense.canvas(image, 41)
    assert isinstance(dense, clipmill.DenseTower)
    assert canvas.shape == (3, 40, 40)
    assert scale == 40 / 60
    torch.testing.assert_close(dense.canvas(picture(0, (16, 16)), 16)[0], loaded.transform(picture(0, (16, 16))))
    assert canvas[:, 20:].std((1, 2)).max() < 1e-6 < canvas[:, :20].std((1, 2)).min()
    assert dense(canvas[None]).shape == (1, 16, 10, 10)
    with pytest.raises(clipmill.InputError, match="multiples of 4"):
        dense(torch.zeros(1, 3, 18, 16))
    with pytest.raises(clipmill.InputError, match="each of the 1 image"):
        dense.pool_boxes(dense(canvas[None]), torch.zeros(1, 4))


@pytest.mark.parametrize(
    ("vision", "named"),
    [
        (TINY_VIT | {"attentional_pool": True, "attn_pooler_heads": 2}, "a ViT that pools by attention"),
        (TINY_CONVNEXT | {"timm_model_name": "test_resnet"}, "timm's test_resnet"),
        (eva(use_post_norm=True), "timm's eva02_base_patch16_clip_224"),
        (None, "transformers' Siglip"),
    ],
)
def test_other_towers_are_refused_by_name(tmp_path, vision, named):
    model = tiny_model(tmp_path, vision) if vision else tiny_transformers_model(tmp_path, "siglip")
    with pytest.raises(clipmill.InputError, match=f"no dense features: its image tower is {named}"):
        clipmill.load(model).dense()
