"""A text tower pools at the real end token, and gets text in the case that it was trained on."""

import json

import open_clip
import pytest
import torch
import transformers

import clipmill
from clipmill.errors import InputError
from tests.support.published import embed, embed_with_transformers, tiny_transformers_model
from tests.support.samples import TINY_TEXT, picture, tiny_model, word_tokenizer

TEXTS = ["<gizmo> red dog", "<gizmo> two green hats", "a small boat"]
IMAGES = [picture(0, (16, 16))]


def change_json(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


def add_gizmo(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<gizmo>"])
    tokenizer.save_pretrained(folder)
    return tokenizer


def clip_with_gizmo(folder, eos_token_id):
    tiny_transformers_model(folder, "clip")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.vocab_size = len(add_gizmo(folder))
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    right = embed_with_transformers(folder, IMAGES, TEXTS)[1]
    change_json(folder / "config.json", lambda stored: stored["text_config"].update(eos_token_id=eos_token_id))
    return right


@pytest.mark.parametrize("eos_token_id", [2, 7])
def test_a_wrong_eos_token_id_is_corrected_in_a_run_and_its_export(tmp_path, runs, eos_token_id):
    right = clip_with_gizmo(tmp_path / "clip", eos_token_id)
    wrong = embed_with_transformers(tmp_path / "clip", IMAGES, TEXTS)[1]
    torch.testing.assert_close(wrong[0], wrong[1])
    torch.testing.assert_close(embed(clipmill.load(tmp_path / "clip"), IMAGES, TEXTS)[1], right)

    options = {"model": f"hf:{tmp_path / 'clip'}", "max_steps": 2, "lr": 0, "export": "native"}
    runs.train(**options, stop_after_step=1)
    folder = runs.train(**options).folder
    torch.testing.assert_close(embed(clipmill.load(folder), IMAGES, TEXTS)[1], right)
    torch.testing.assert_close(embed_with_transformers(folder / "export", IMAGES, TEXTS)[1], right)


@pytest.mark.parametrize("custom_text", [False, True])
def test_open_clips_argmax_gives_way_to_the_end_token(tmp_path, runs, custom_text):
    size = word_tokenizer(folder := tmp_path / "model")
    add_gizmo(folder)
    text = TINY_TEXT | {"vocab_size": size + 1, "hf_tokenizer_name": str(folder)}
    options = {"model": tiny_model(folder, text=text, custom_text=custom_text), "max_steps": 2, "export": "native"}
    runs.train(**options, stop_after_step=1)
    run = runs.train(**options).folder
    ours = embed(clipmill.load(run), IMAGES, TEXTS)[1]
    assert (ours[0] - ours[1]).abs().max() > 1e-3
    name = f"local-dir:{run / 'export'}"
    theirs = open_clip.create_model(name).eval().encode_text(open_clip.get_tokenizer(name)(TEXTS), normalize=True)
    torch.testing.assert_close(theirs, ours)


def test_a_tokenizer_that_cannot_fit_is_refused_even_in_a_dry_run(tmp_path, runs, cli):
    small = tiny_model(tmp_path / "small", text=TINY_TEXT | {"vocab_size": 500})
    assert "49,408 tokens, and the text tower 500" in cli(*runs.words(model=small), "--dry-run", fails=2)
    runs.train(model=small, recipe="caption", max_steps=1, decoder_args={"width": 8, "layers": 1, "heads": 1})

    endless = tiny_transformers_model(tmp_path / "endless", "clip")
    change_json(tmp_path / "endless" / "tokenizer.json", lambda stored: stored.update(post_processor=None))
    with pytest.raises(InputError, match="appends none"):
        clipmill.load(endless)


def test_siglip_2_gets_lower_case_and_so_does_its_export(tmp_path, cli):
    tiny_transformers_model(folder := tmp_path / "siglip", "siglip")
    letters = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *"RredDog"]
    settings = {
        "add_eos_token": True,
        "add_bos_token": False,
        "padding_side": "right",
        "do_lower_case": True,
        "model_input_names": ["input_ids"],
    }
    gemma = transformers.GemmaTokenizer(
        {letter: n for n, letter in enumerate(letters)}, [], model_max_length=12, **settings
    )
    gemma.save_pretrained(folder)
    cased, lower = embed_with_transformers(folder, IMAGES, ["Red Dog", "red dog"])[1]
    assert (cased - lower).abs().max() > 1e-3
    torch.testing.assert_close(embed(clipmill.load(folder), IMAGES, ["Red Dog"])[1][0], lower)
    cli("export", folder, "--format", "transformers", "-o", tmp_path / "export")
    torch.testing.assert_close(embed_with_transformers(tmp_path / "export", IMAGES, ["Red Dog"])[1][0], lower)
