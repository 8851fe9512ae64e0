"""CoCa against open_clip's own task, which holds its model and its loss."""

import open_clip
import pytest
import torch
from open_clip.task import CoCaTask
from PIL import Image

from clipmill.data.loader import read_rows
from tests.support.gradients import Reference, assert_same_gradients, engine_gradients
from tests.support.processes import on_ranks
from tests.support.samples import caption, pair, pair_shards, picture, tiny_coca

# A "!" that does not end a word is the token that also pads.
EXCLAIMED = {number: pair(number)[1] | {"txt": f"a !~ {caption(number)}".encode()} for number in range(0, 12, 2)}


def open_clips_gradients(options, *, masks=True, **weights):
    reference = Reference(options)
    loader = reference._loader
    samples = [sample for sample, _ in read_rows(loader.source, loader.sampler, 0, range(7), loader.transform.sample)]
    tokens, is_real = reference._tokenizer([text for _, text, _ in samples], output_mask=True)
    images = torch.stack([reference._normalise(Image.fromarray(crop.numpy())) for crop, _, _ in samples])
    assert not torch.equal(is_real, tokens != 0), "a caption should hold the padding token"
    batch = {"image": images, "text": tokens} | ({"text_valid": is_real} if masks else {})
    loss = CoCaTask(reference.model, verbose=False, **weights).training_forward(batch)[0]["loss"]
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in reference.model.named_parameters()}


@pytest.fixture
def options(runs, tmp_path):
    shards = pair_shards(tmp_path / "shards", 12, replace=EXCLAIMED)
    return runs.options | {"model": tiny_coca(tmp_path / "coca"), "train_data": shards, "global_batch_size": 7}


@pytest.mark.slow
def test_the_loss_and_gradients_equal_open_clips(options):
    expected = open_clips_gradients(options)
    split = options | {"accum_freq": 2, "kept_graphs": 1, "caption_loss_chunk_size": 5}
    cases = [split, split | {"fsdp": True, "grad_checkpointing": True}]
    for result in [*engine_gradients([options]), *on_ranks(2, engine_gradients, cases)[1]]:
        assert_same_gradients(result, expected, 1e-4)
        assert result[2]["image tower"] == "fast"


def test_open_clips_flags_mean_the_same(options, tmp_path):
    options |= {"model": tiny_coca(tmp_path / "second", pooling="cascade"), "fused_caption_loss": True}
    options |= {"coca_caption_loss_weight": 0.5, "coca_contrastive_loss_weight": 3, "caption_z_loss_weight": 0.01}
    options |= {"text_attention_mask": False}
    weights = {"caption_loss_weight": 0.5, "clip_loss_weight": 3, "caption_z_loss_weight": 0.01}
    assert_same_gradients(engine_gradients([options])[0], open_clips_gradients(options, masks=False, **weights), 1e-4)


@torch.no_grad()
def test_a_trained_coca_writes_the_captions_of_its_own_forward_pass(runs, options, cli, tmp_path):
    with torch.enable_grad():
        folder = runs.train(**options | {"max_steps": 2, "export": "native"}).folder
    picture(0).save(tmp_path / "a.png")
    [line] = cli("caption", folder, tmp_path / "a.png", "--json", "--min-length", 4, "--max-length", 4)

    name = f"local-dir:{folder}/export"
    (model, transform), tokenizer = open_clip.create_model_from_pretrained(name), open_clip.get_tokenizer(name)
    tokens = [tokenizer.sot_token_id]
    for _ in range(4):
        logits = model.eval()(transform(picture(0))[None], torch.tensor([tokens]))["logits"]
        tokens.append(int(logits[0, -1, : tokenizer.sot_token_id].argmax()))
    assert line["caption"] == tokenizer.decode(tokens[1:]).strip()
