"""Every fast path, under every way of dividing a step, against the library's own model and a dense loss."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from clipmill.data.loader import read_rows
from clipmill.distributed import World
from clipmill.models.factory import build_model
from clipmill.run import memory
from clipmill.towers.lora import add_adapters, merge_adapters
from clipmill.towers.normalize import Normalize
from tests.support import published
from tests.support.gradients import assembled, engine_gradients, first_batches, relative_error
from tests.support.processes import on_ranks
from tests.support.samples import TINY_TEXT, TINY_VIT, tiny_model, word_tokenizer

CPU = World(torch.device("cpu"))
BIDIRECTIONAL = {"no_causal_mask": True, "pool_type": "last", "proj_bias": True}
CUSTOM = {"qk_norm": True, "scale_heads": True, "scale_attn": True, "scale_attn_inner": True, "scale_fc": True}


def timm_tower(name, pool, **settings):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
    tower = {"timm_model_name": name, "timm_pool": pool, "timm_proj": "linear", "image_size": 16}
    return tower | {"timm_model_kwargs": sizes | settings}


# The image tower, the text tower and other settings of an open_clip model.
OPEN_CLIP = {
    "vit": (TINY_VIT | {"layers": 3}, {}, {"quick_gelu": True}),
    "vit-mean": (TINY_VIT | {"pool_type": "avg"}, BIDIRECTIONAL, {}),
    "custom-blocks": (TINY_VIT | CUSTOM, CUSTOM, {"custom_text": True}),
    "cosine-attention": (TINY_VIT | {"scaled_cosine_attn": True}, BIDIRECTIONAL | CUSTOM, {"custom_text": True}),
    "timm-token": (timm_tower("vit_base_patch16_224", "token", init_values=0.5), {"no_causal_mask": True}, {}),
    "timm-mean": (
        timm_tower("vit_base_patch16_224", "avg", qk_norm=True),
        {"no_causal_mask": True, "use_pad_mask": True, "pool_type": "first"},
        {"custom_text": True},
    ),
    "timm-siglip": (timm_tower("vit_base_patch16_siglip_224", "map"), BIDIRECTIONAL, {"custom_text": True}),
    "eva": (timm_tower("eva_giant_patch14_224", "token"), {}, {}),
    "eva02": (timm_tower("eva02_base_patch16_clip_224", "token"), {}, {"custom_text": True}),
    "eva02-post-norm": (timm_tower("eva02_enormous_patch14_clip_224", "token"), {}, {}),
    "perception-encoder": (timm_tower("vit_pe_core_base_patch16_224", "map"), {}, {"custom_text": True}),
}
MODELS = [*OPEN_CLIP, "hf-clip", "hf-siglip", "bert"]
PARTLY_FROZEN = {"unfreeze_blocks": 1, "lock_text": True, "lock_text_unlocked_layers": 2}
# Of the micro-batches, one, some or all keep their graphs.
ALONE = [{}, {"accum_freq": 3, "kept_graphs": 1}, {"accum_freq": 3, "grad_checkpointing": True}]
ON_RANKS = [{"accum_freq": 3, "kept_graphs": 2}, {"accum_freq": 2, "kept_graphs": 1, "fsdp": True}]


def model_named(name, folder):
    if name == "bert":
        bert = str(published.tiny_encoders(folder)["text_model"])
        word_tokenizer(folder)
        text = {"hf_model_name": bert, "hf_tokenizer_name": bert, "hf_proj_type": "linear", "context_length": 12}
        return tiny_model(folder, TINY_VIT, text)
    if name not in OPEN_CLIP:
        return published.tiny_transformers_model(folder, name.removeprefix("hf-"))
    vision, text, settings = OPEN_CLIP[name]
    return tiny_model(folder, vision, TINY_TEXT | text, **settings)


def dense_gradients(options):
    """The stock forward pass, on the crops and captions that the plan chooses."""
    plan, parts, loader = assembled(options | {"fast_towers": False}, CPU)
    model, preprocess, rows = parts.built.model, parts.built.preprocess, range(plan.split.global_size)
    samples = [sample for sample, _ in read_rows(loader.source, loader.sampler, 0, rows, loader.transform.sample)]
    pixels = torch.stack([crop for crop, _, _ in samples]) / 255
    pixels = (pixels - torch.tensor(preprocess["mean"])) / torch.tensor(preprocess["std"])
    images = model.encode_image(pixels.permute(0, 3, 1, 2), normalize=True)
    texts = model.encode_text(parts.built.tokenizer([text for _, text, _ in samples]), normalize=True)
    logits, labels = model.logit_scale.exp() * images @ texts.T, torch.tensor(rows)
    if options["siglip"]:
        loss = -F.logsigmoid((2 * torch.eye(len(rows)) - 1) * (logits + model.logit_bias)).sum() / len(rows)
    else:
        loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    loss.backward()
    return loss.item(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(ours, theirs, tolerance=1e-5):
    """A gradient that is zero but for rounding, like that of a key's bias, is judged against the whole."""
    loss, gradients, summary = ours
    assert [summary["image tower"], summary["text tower"]] == ["fast", "fast"]
    assert loss == pytest.approx(theirs[0], rel=tolerance)
    assert gradients.keys() == theirs[1].keys()
    floor = 1e-2 * torch.cat([each.flatten() for each in theirs[1].values()]).norm()
    errors = {name: (gradients[name] - each).norm() / max(each.norm(), floor) for name, each in theirs[1].items()}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}


@pytest.mark.parametrize("siglip", [False, True], ids=["clip", "sigmoid"])
@pytest.mark.parametrize("ranks", [None, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_equal_those_of_the_stock_model_and_a_dense_loss(runs, tmp_path, name, ranks, siglip):
    common = runs.options | {"model": model_named(name, tmp_path / "model"), "global_batch_size": 13, "siglip": siglip}
    cases = [common | case for case in (ON_RANKS if ranks else ALONE)]
    frozen = common | PARTLY_FROZEN | {"accum_freq": 2, "kept_graphs": 1}
    expected = [dense_gradients(common)] * len(cases) + [dense_gradients(frozen)]
    cases.append(frozen | {"fsdp": ranks == 3})
    for results in on_ranks(ranks, engine_gradients, cases) if ranks else [engine_gradients(cases)]:
        for ours, theirs in zip(results, expected, strict=True):
            assert_same(ours, theirs)


def block_calls(options):
    """For one step: how often each tower's first and last block run forwards."""
    plan, parts, loader = assembled(options, CPU)
    towers, calls = parts.method.objective.towers, Counter()
    for side, tower in (("image", towers.image), ("text", towers.text)):
        for end in (0, -1):
            tower.blocks()[end].register_forward_pre_hook(lambda *_, key=(side, end): calls.update([key]))
    parts.update.grad_cache(first_batches(plan, loader, CPU)[0], 0)
    return [calls[side, end] for side in ("image", "text") for end in (0, -1)]


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"kept_graphs": 1}, [7, 7, 7, 7]),
        ({"kept_graphs": 3}, [5, 5, 5, 5]),
        ({}, [4, 4, 4, 4]),
        ({"kept_graphs": 1, "siglip": True}, [4, 4, 7, 7]),
        ({"kept_graphs": 1, "unfreeze_blocks": 1, "lock_text": True}, [4, 7, 4, 4]),
    ],
    ids=["replayed", "some graphs kept", "all fit", "sigmoid loss", "frozen prefix and locked tower"],
)
def test_only_what_needs_a_replay_gets_one(runs, options, calls):
    assert block_calls(runs.options | {"accum_freq": 4} | options) == calls


def test_only_a_share_of_the_blocks_is_recomputed(runs, tmp_path, monkeypatch):
    options = runs.options | {"model": model_named("vit", tmp_path), "siglip": False}
    expected, fitting = dense_gradients(options), memory._split_that_fits
    monkeypatch.setattr(memory, "_split_that_fits", lambda *given: replace(fitting(*given), recomputed_share=0.5))
    options["grad_checkpointing"] = True
    assert block_calls(options) == [2, 1, 2, 1]
    assert_same(*engine_gradients([options]), expected)


def test_a_cached_prefix_leaves_the_later_dropout_masks_as_they_were(runs, tmp_path):
    vision = timm_tower("vit_base_patch16_224", "token", proj_drop_rate=0.3) | {"timm_drop_path": 0.3}
    options = runs.options | {"model": tiny_model(tmp_path, vision), "accum_freq": 3, "unfreeze_blocks": 2}
    replayed, kept = engine_gradients([options | {"kept_graphs": 1}, options])
    assert_same(replayed, kept)


@pytest.mark.parametrize("name", ["vit", "eva", "hf-siglip"])
def test_lora_has_the_gradients_of_merged_weights(runs, tmp_path, name):
    options = runs.options | {"model": model_named(name, tmp_path / "model"), "lora_rank": 2}
    plan, parts, loader = assembled(options, CPU)
    model, [[batch]] = parts.built.model, first_batches(plan, loader, CPU)
    trained = {key: p for key, p in model.named_parameters() if key.endswith((".up", ".down")) and "vis" in key}
    with torch.no_grad():
        for parameter in trained.values():
            parameter.normal_(std=0.1)
    ours = parts.method.objective.towers.encode_images(batch["images"])

    stock = build_model(plan.config).model
    merged = merge_adapters(model.state_dict(keep_vars=True))[0]
    stock.forward = stock.encode_image
    theirs = torch.func.functional_call(stock, merged, (Normalize(parts.built.preprocess)(batch["images"]), True))
    weights = torch.randn(ours.shape)
    pairs = zip(*(torch.autograd.grad(each, [*trained.values()], weights) for each in (ours, theirs)), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 1e-4


def test_lora_forms_no_gradient_of_the_frozen_matrix():
    block, inputs = torch.nn.Sequential(torch.nn.Linear(256, 256)).requires_grad_(False), torch.randn(500, 256)
    add_adapters(block, 4, 4)
    with FlopCounterMode(display=False) as counter:
        block(inputs.requires_grad_()).sum().backward()
    assert counter.get_total_flops() < 2.1 * (2 * 500 * 256 * 256)  # forwards, and for the inputs' gradient
