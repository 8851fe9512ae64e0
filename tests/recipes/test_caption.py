"""The captioning recipe, from its loss to its command."""

import json

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import clipmill
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve
from clipmill.data.loader import read_rows
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.recipes.caption.caption_metrics import caption_scores
from tests.support.gradients import assembled, assert_same_gradients, engine_gradients
from tests.support.published import tiny_encoders, tiny_transformers_model
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, caption, encode, pair_shards, picture, tiny_model

CPU = World(torch.device("cpu"))


@pytest.fixture(autouse=True)
def _captioning(runs):
    runs.options |= {"recipe": "caption", "max_steps": 2, "warmup": 1}


def summed_loss(loaded, image, text, smoothing=0.0):
    """Of one caption, with no padding, no chunks and no batch."""
    model, transform, tokenizer = loaded
    row = [token for token in tokenizer([text])[0].tolist() if token >= 0]
    logits = model.text_decoder.head(model(transform(image)[None], torch.tensor([row[:-1]]))[0])
    return F.cross_entropy(logits, torch.tensor(row[1:]), label_smoothing=smoothing, reduction="sum"), len(row) - 1


def test_the_loss_is_the_smoothed_mean_over_all_real_tokens(runs):
    plan, parts, loader = assembled(runs.options, CPU)
    built = parts.built
    samples = [sample for sample, _ in read_rows(loader.source, loader.sampler, 0, range(12), loader.transform.sample)]
    loaded = built.model, built.transform, built.tokenizer
    terms = [summed_loss(loaded, Image.fromarray(crop.numpy()), text, 0.1) for crop, text, _ in samples]
    assert len({count for _, count in terms}) > 3
    (loss := sum(total for total, _ in terms) / sum(count for _, count in terms)).backward()
    expected = loss.item(), {name: parameter.grad for name, parameter in built.model.named_parameters()}
    split = {"accum_freq": 3, "caption_loss_chunk_size": 7, "grad_checkpointing": True}
    for result in engine_gradients([runs.options, runs.options | split]):
        assert_same_gradients(result, expected, 1e-4)
    assert (plan.schedule.name, plan.config.wd) == ("inverse-sqrt", 0.05)


@pytest.mark.parametrize(
    ("typed", "rates"),
    [
        ({}, (1e-4, 1e-3)),
        ({"lr": 0.5}, (0.5, 0.5)),
        ({"decoder_lr": 0.5}, (1e-4, 0.5)),
        ({"lr": 1, "encoder_lr": 0}, (0, 1)),
    ],
)
def test_each_part_has_its_rate(runs, typed, rates):
    plan, parts, _ = assembled(runs.options | {"lr": None} | typed, CPU)
    groups, model = parts.method.parameter_groups, parts.built.model
    rate_of = {p: plan.config.lr * group["rate_share"] for group in groups for p in group["params"]}
    for part, rate in zip((model.visual, model.text_decoder), rates, strict=True):
        assert {round(rate_of[parameter], 9) for parameter in part.parameters()} == {rate}


@pytest.mark.slow
def test_validation_counts_each_reference_once_on_any_ranks_and_keeps_the_best(runs, tmp_path, cli):
    references = {n: [caption(n + 100 * k) for k in range(1 + n % 3)] for n in range(7)}
    for number in references:
        picture(number).save(tmp_path / f"{number}.png")
    rows = [f"{number}.png,{text}\n" for number, own in references.items() for text in own]
    (tmp_path / "val.csv").write_text("image,caption\n" + "".join(sorted(rows, key=len)))
    runs.finish(
        ranks=2, val_data=tmp_path / "val.csv", max_steps=12, lr=0.02, eval_every_steps=6, beam_size=2, batch_size=4
    )

    loaded = model, transform, tokenizer = clipmill.load(runs.output_dir / "run")
    with torch.no_grad():
        terms = [summed_loss(loaded, picture(number), text) for number, own in references.items() for text in own]
    images = torch.stack([transform(picture(number)) for number in references])
    written = list(map(tokenizer.decode, model.generate(images, beam_size=2)))
    expected = caption_scores(written, list(references.values()))
    expected["loss"] = float(sum(total for total, _ in terms) / sum(count for _, count in terms))
    assert expected["cider"] > 0
    assert {name: runs.series(key=f"eval/val_{name}")[12] for name in expected} == pytest.approx(expected, rel=1e-4)
    [line] = cli(
        "eval", runs.output_dir / "run", "--data", tmp_path / "val.csv", "--beam-size", 2, "--json", "--workers", 0
    )
    assert line["metrics"] == pytest.approx(expected | {"main_metric": expected["cider"]}, rel=1e-4)
    losses = runs.series(key="eval/val_loss")
    assert torch.load(runs.checkpoints() / "best.pt", weights_only=True)["step"] == min(losses, key=losses.get)


def test_it_learns_captions_by_heart_and_shows_them_as_text(runs, tmp_path, cli, capsys):
    texts = ["a t-shirt (red).", "赤い犬", "<b>bold</b> *one*"]
    (pictures := tmp_path / "pictures").mkdir()
    for number in range(3):
        picture(number).save(pictures / f"{number}.png")
    data = pair_shards(
        tmp_path / "s", 3, replace={n: {"png": encode(picture(n)), "txt": t.encode()} for n, t in enumerate(texts)}
    )
    options = {"train_data": data, "val_data": data, "global_batch_size": 3, "max_steps": 60, "lr": 0.03, "warmup": 10}
    options |= {"tokenizer_args": "min_frequency=1", "decoder_args": ["width=16", "layers=1"], "eval_every_steps": 30}
    folder = runs.train(**options, report_to="tensorboard,wandb", histogram_every_steps=60).folder

    (pictures / "broken.png").write_text("<html>")
    assert clipmill.cli.main(["caption", str(folder), str(pictures), "--beam-size", "2", "--batch-size", "2"]) == 2
    output = capsys.readouterr()
    assert output.out.splitlines() == [f"{pictures}/{number}.png\t{text}" for number, text in enumerate(texts)]
    assert "broken.png: not an image" in output.err
    assert "犬" in json.loads((folder / "vocabulary.json").read_text())["words"]
    assert "&lt;b&gt;bold" in (folder / "report.html").read_text()
    assert list(folder.glob("wandb/*/files/media/images/eval/pictures*.png"))
    events = EventAccumulator(str(folder / "tensorboard"), {"images": 0, "tensors": 0}).Reload()
    assert [event.step for event in events.Images("eval/pictures/01")] == [0, 30, 60]
    shown = {events.Tensors(tag)[-1].tensor_proto.string_val[0].decode() for tag in events.Tags()["tensors"]}
    assert shown == {f"    {text}\n" for text in texts}
    assert "no image" in cli("caption", folder, tmp_path / "absent.png", fails=2)
    assert "--max-length" in cli("caption", folder, pictures / "0.png", "--max-length", 99, fails=2)
    assert "captioner" in cli("export", folder, "--format", "open_clip", "-o", tmp_path / "out", fails=2)


def test_a_finished_clip_run_becomes_a_captioner_with_its_tower_frozen(runs, cli, tmp_path):
    clip = runs.train("clip", recipe="contrastive", siglip=True, image_mean=0.3).folder
    runs.train(model=clip, lock_image=True)
    before, after = runs.latest("clip"), runs.latest()
    tower = {name.replace("tower.", ""): weight for name, weight in after["state_dict"].items() if "visual" in name}
    torch.testing.assert_close(tower, {name: before["state_dict"][name] for name in tower}, rtol=0, atol=0)
    assert after["run"]["model"]["preprocess_cfg"]["mean"] == [0.3] * 3
    assert after["state_dict"]["text_decoder.positions"].shape == (24, 8), "the text tower's context and width"
    picture(0).save(tmp_path / "a.png")
    assert "no decoder" in cli("caption", clip, tmp_path / "a.png", fails=2)


def timm_folder(folder):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return {"model": None, "vision_model": folder, "force_image_size": 32}


PARTS = {
    "ResNet and LSTM": lambda folder: {
        "model": tiny_model(folder, TINY_RESNET),
        "decoder": "lstm",
        "precision": "amp_bf16",
    },
    "timm tower and BPE": lambda folder: {"model": tiny_model(folder, TINY_CONVNEXT), "tokenizer": "ViT-B-32"},
    "timm alone": timm_folder,
    "transformers alone": lambda folder: {"model": None, "vision_model": tiny_encoders(folder)["vision_model"]},
    "SigLIP and its tokenizer": lambda folder: {
        "model": tiny_transformers_model(folder, "siglip"),
        "tokenizer": folder,
    },
}


@pytest.mark.parametrize("parts", PARTS)
def test_every_kind_of_part_trains_and_loads_without_its_source(runs, tmp_path, parts):
    options = PARTS[parts](tmp_path / "source") | {"max_steps": 1, "global_batch_size": 4, "max_length": 3}
    options |= {} if options["model"] else {"decoder_args": {"width": 8, "layers": 1}}
    folder = runs.train(**options).folder
    (tmp_path / "source").rename(tmp_path / "gone")
    model, transform, tokenizer = clipmill.load(folder)
    assert model.encode_image(transform(picture(0))[None]).ndim == 3
    assert tokenizer.decode(tokenizer.inner.encode("a red dog")) == "a red dog"
    moments = runs.moments()
    assert any(name.startswith("visual") for name in moments)
    for moment in moments.values():
        assert moment["exp_avg"].isfinite().all()


def test_word_vectors_start_the_embeddings(runs, tmp_path, logged):
    (tmp_path / "glove.txt").write_text("zebra 9 9 9\ndog 1 2 3\nred -1 0 0.5\n")
    options = {"word_vectors": tmp_path / "glove.txt", "lr": 0}
    runs.train(**options, stop_after_step=1)
    assert any("for 2 of 13 words (15.4%)" in line for line in logged)
    (tmp_path / "glove.txt").unlink()
    model, _, tokenizer = clipmill.load(runs.train(**options).folder)
    assert model.text_decoder.embedding.weight[tokenizer.inner.encode("dog red")].tolist() == [[1, 2, 3], [-1, 0, 0.5]]


def test_a_warm_start_keeps_the_weights_and_takes_in_new_words(runs, tmp_path):
    first = runs.train("first", export="native").folder
    other = pair_shards(tmp_path / "other", 2, replace={0: {"png": encode(picture(0)), "txt": b"owl owl"}})
    torch.save(before := runs.latest("first")["state_dict"], tmp_path / "bare.pt")
    starts = {"run": {"pretrained": first}, "export": {"pretrained": first / "export"}}
    starts = {name: start | {"train_data": other} for name, start in starts.items()} | {
        "bare": {"resume": tmp_path / "bare.pt"}
    }
    for name, start in starts.items():
        runs.train(name, lr=0, max_steps=1, **start)
        after = runs.latest(name)["state_dict"]
        torch.testing.assert_close({key: after[key][: len(weight)] for key, weight in before.items()}, before)
        assert len(after["text_decoder.head.bias"]) == len(before["text_decoder.head.bias"]) + (name != "bare")
    with pytest.raises(InputError, match="another captioner's"):
        runs.train("other", pretrained=first, decoder="lstm")
    with pytest.raises(InputError, match=r"decoder\.args\.layers"):
        runs.train("first", decoder_args={"layers": 1})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"recipe": "contrastive", "label_smoothing": 0}, "--label-smoothing belongs to --recipe caption"),
        (
            {"recipe": "supcon", "coca_caption_loss_weight": 1},
            "--coca-caption-loss-weight belongs to --recipe contrastive",
        ),
        ({"temperature": 1}, "--temperature belongs to --recipe supcon"),
        ({"lock_text": True}, "--lock-text does not apply"),
        ({"image_lr": 1}, "Use --encoder-lr"),
        ({"export": "open_clip"}, "--export native"),
        ({"recipe_args": "a=1"}, "go with an import path"),
    ],
)
def test_options_of_other_recipes_are_refused_by_name(runs, options, reason):
    with pytest.raises(InputError, match=reason):
        resolve(merge_layers(("", runs.options | options)))
