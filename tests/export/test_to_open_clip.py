import open_clip
import pytest
import torch
import transformers

from clipmill.export import transformers_format
from tests.support.published import (
    TOWER,
    VISION,
    embed,
    embed_with_transformers,
    tiny_encoders,
    tiny_transformers_model,
)
from tests.support.samples import caption, picture

IMAGES, TEXTS = [picture(n, (16, 16)) for n in range(2)], [caption(n) for n in range(6)]


def save_with_clips_tokenizer(folder):
    """As OpenAI's models are published: with the end token 2, which stands for the highest."""
    text = TOWER | {"max_position_embeddings": 12, "eos_token_id": 2}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8))
    model.save_pretrained(folder)
    tokenizer = transformers_format._clip_tokenizer(open_clip.SimpleTokenizer(context_length=12))
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(folder)


@pytest.mark.parametrize("kind", ["published clip", "metaclip_2", "siglip"])
def test_open_clip_gives_the_embeddings_and_logits_of_transformers(cli, tmp_path, kind):
    source, name = tmp_path / "source", f"local-dir:{tmp_path / 'out'}"
    save_with_clips_tokenizer(source) if kind == "published clip" else tiny_transformers_model(source, kind)
    original, processor = (
        transformers.AutoModel.from_pretrained(source),
        transformers.AutoProcessor.from_pretrained(source),
    )
    for parameter in original.parameters():  # so that no two biases or norms are alike
        parameter.data += 0.1 * torch.randn_like(parameter)
    original.save_pretrained(source)
    if kind != "siglip":
        processor.image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
        processor.save_pretrained(source)
    cli("export", f"hf:{source}", "--format", "open_clip", "-o", tmp_path / "out")

    model, transform = open_clip.create_model_from_pretrained(name)
    loaded = model.eval(), transform, open_clip.get_tokenizer(name)
    torch.testing.assert_close(embed(loaded, IMAGES, TEXTS), embed_with_transformers(source, IMAGES, TEXTS))
    for logit in ["logit_scale", "logit_bias"] if kind == "siglip" else ["logit_scale"]:
        assert getattr(model, logit).item() == getattr(original, logit).item()
    assert isinstance(loaded[2], open_clip.SimpleTokenizer) == (kind == "published clip")


def test_what_open_clip_cannot_express_is_refused_by_name(runs, cli, tmp_path):
    cropping = tiny_transformers_model(tmp_path / "clip", "clip")
    error = cli("export", cropping, "--format", "open_clip", "-o", tmp_path / "out", fails=2)
    assert "resizes to another size than it crops" in error
    assert "vision-text-dual-encoder" in cli(*runs.words(export="open_clip", **tiny_encoders(tmp_path)), fails=2)


@pytest.mark.parametrize("library", ["open_clip", "transformers"])
def test_an_export_does_not_inherit_the_tokenizer_that_its_folder_held(cli, tmp_path, library):
    source, folder = tiny_transformers_model(tmp_path / "source", "siglip"), tmp_path / "out"
    folder.mkdir()
    (folder / "special_tokens_map.json").write_text('{"pad_token": "dog"}')
    (folder / "notes.txt").write_text("mine")
    cli("export", source, "--format", library, "-o", folder, "--overwrite")
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(each) for each in (folder, tmp_path / "source"))
    assert ours(TEXTS, padding="max_length") == theirs(TEXTS, padding="max_length")
    assert (folder / "notes.txt").read_text() == "mine"
