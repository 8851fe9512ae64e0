import shutil

import open_clip
import pytest
import torch
import transformers
from open_clip.loss import DistillClipLoss
from PIL import Image

import clipmill
from clipmill.data.loader import read_rows
from clipmill.distributed import World
from clipmill.models.factory import build_model
from clipmill.options.model import ModelOptions
from clipmill.towers.text_batches import bucket_captions
from tests.support.gradients import Reference, assembled, assert_same_gradients, engine_gradients, first_batches
from tests.support.processes import on_ranks
from tests.support.published import embed, tiny_encoders, tiny_transformers_model
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, TINY_TEXT, TINY_VIT, caption, picture, tiny_model

ALONE = World(torch.device("cpu"))


def trainable(runs, **options):
    return {n for n, p in assembled(runs.options | options, ALONE)[1].built.model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("groups", [0, 1, 2, 9])
def test_locking_leaves_what_open_clips_does(runs, model, groups):
    theirs = open_clip.create_model(model)
    theirs.lock_image_tower(groups)
    theirs.lock_text_tower(groups)
    expected = {name for name, parameter in theirs.named_parameters() if parameter.requires_grad}
    assert (
        trainable(
            runs, lock_image=True, lock_image_unlocked_groups=groups, lock_text=True, lock_text_unlocked_layers=groups
        )
        == expected
    )
    if groups:
        assert trainable(runs, unfreeze_blocks=groups - 1, lock_text=True, lock_text_unlocked_layers=groups) == expected


def test_blocks_unfreeze_in_transformers_models_alike(runs, tmp_path):
    def parts(kind, blocks):
        names = trainable(
            runs, model=tiny_transformers_model(tmp_path / kind, kind), unfreeze_blocks=blocks, lock_text=True
        )
        return {".".join(name.replace("encoder.layers.", "").split(".")[:2]) for name in names if "logit" not in name}

    assert parts("clip", 0) == {"visual_projection.weight"}
    assert parts("siglip", 0) == {"vision_model.head"}
    assert parts("siglip", 2) == {f"vision_model.{part}" for part in (1, 2, "post_layernorm", "head")}
    assert "vision_model.embeddings" in parts("clip", -1)


def train_all(cases):
    return [str(clipmill.train(options).checkpoint) for options in cases]


@pytest.mark.slow
def test_on_two_ranks_frozen_tensors_keep_their_bits_and_the_rest_change(runs, tmp_path):
    image = {"lock_image": True, "lock_image_freeze_bn_stats": True}
    towers = {"resnet": TINY_RESNET, "convnext": TINY_CONVNEXT, "vit": TINY_VIT}
    cases = [
        ("resnet", image | {"accum_freq": 2}, "visual"),
        (
            "resnet",
            {"unfreeze_blocks": 1, "siglip": True},
            ("visual.conv", "visual.bn", *(f"visual.layer{n}" for n in (1, 2, 3))),
        ),
        ("convnext", image | {"siglip": True, "fsdp": True, "accum_freq": 2}, "visual"),
        ("vit", {"lock_text": True, "accum_freq": 3}, ("transformer", "token", "positional", "ln_final", "text")),
    ]
    options = [
        runs.options | own | {"model": tiny_model(tmp_path / tower, towers[tower]), "name": str(number), "max_steps": 3}
        for number, (tower, own, _) in enumerate(cases)
    ]
    starts = [assembled(each | {"fsdp": False}, ALONE)[1].built.model.state_dict() for each in options]
    on_ranks(2, train_all, options)
    for number, (start, (*_, frozen)) in enumerate(zip(starts, cases, strict=True)):
        saved = runs.latest(str(number))
        unchanged = {name for name, tensor in saved["state_dict"].items() if torch.equal(tensor, start[name])}
        assert unchanged == {name for name in start if name.startswith(frozen)}
        assert not [name for name in saved.get("optimizer_state", ()) if name.startswith(frozen)]


def test_a_locked_tower_runs_once_and_the_others_dropout_is_replayed(runs, tmp_path):
    options = tiny_encoders(tmp_path, dropout=0.3) | {"lock_image": True, "accum_freq": 3, "kept_graphs": 1}
    plan, parts, loader = assembled(runs.options | options, ALONE)
    model, images, texts = parts.built.model, [], []
    model.vision_model.register_forward_hook(lambda _, inputs, outputs: images.append(outputs[0].requires_grad))
    parts.method.objective.register_forward_hook(lambda _, inputs, outputs: texts.append(outputs.features["texts"]))
    parts.update(first_batches(plan, loader, ALONE)[0], 0, 1e-3)
    assert images == [False] * 3
    torch.testing.assert_close(texts[3:], texts[:2])


def test_locked_encoders_train_their_new_projections_with_the_whole_models_gradients(runs, tmp_path):
    options = runs.options | tiny_encoders(tmp_path) | {"accum_freq": 2}
    (loss, whole, _), locked = engine_gradients([options, options | {"lock_image": True, "lock_text": True}])
    names = {"visual_projection.weight", "text_projection.weight", "logit_scale"}
    assert trainable(runs, **options, lock_image=True, lock_text=True) == names
    assert_same_gradients((locked[0], {n: locked[1][n] for n in names}), (loss, {n: whole[n] for n in names}))


def test_recomputed_blocks_get_no_backward_pass_where_they_are_frozen(runs, tmp_path):
    options = tiny_encoders(tmp_path) | {"lock_text": True, "lock_text_unlocked_layers": 2, "grad_checkpointing": True}
    plan, parts, loader = assembled(runs.options | options, ALONE)
    blocks, needs_gradient = parts.built.model.text_model.encoder.layer, []
    blocks[0].output.register_forward_hook(lambda _, inputs, output: needs_gradient.append(output.requires_grad))
    parts.update.grad_cache(first_batches(plan, loader, ALONE)[0], 0)
    assert set(needs_gradient) == {False}
    assert blocks[2].output.dense.weight.grad.any()


def test_a_resumed_run_follows_its_model_to_another_folder_but_refuses_another(runs, cli, tmp_path):
    name = tiny_transformers_model(tmp_path / "first", "clip")
    result = runs.train(model=name, lora_rank=2, stop_after_step=1)
    shutil.copytree(tmp_path / "first", tmp_path / "other")
    other = transformers.AutoModel.from_pretrained(tmp_path / "first")
    other.logit_scale.data += 1
    other.save_pretrained(tmp_path / "other")
    for change, expected in [
        ({"model": f"hf:{tmp_path}/other"}, "now names other weights"),
        ({"tokenizer": tmp_path / "other"}, "--tokenizer was None"),
        ({"lock_text": True}, "--lock-text was False"),
    ]:
        assert expected in cli(*runs.words(**{"model": name, "lora_rank": 2} | change), fails=2)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    words = ["export", result.folder, "--format", "transformers", "--alpha", 0.5, "-o"]
    cli(*words, tmp_path / "blend", "--pretrained", moved / "model.safetensors")
    assert runs.train(model=f"hf:{moved}", lora_rank=2, resume=result.checkpoint, stop_after_step=2).step == 2
    cli(*words, tmp_path / "after a step back")


def test_a_dual_encoders_export_keeps_its_caption_length_and_bias(runs, tmp_path):
    options = tiny_encoders(tmp_path) | {"max_seq_length": 7, "siglip": True, "export": "native", "max_steps": 1}
    export = runs.train(**options).folder / "export"
    built = build_model(ModelOptions(model=f"hf:{export}"), siglip=True)
    assert built.tokenizer.context_length == 7
    assert built.model.logit_bias == runs.latest()["state_dict"]["logit_bias"] != -10


def test_rates_follow_the_tower_and_the_depth(runs):
    options = {
        "image_lr": 1e-4,
        "image_layer_decay": 0.5,
        "wd": 0,
        "skip_scheduler": True,
        "max_steps": 1,
        "eps": 1e-12,
    }
    start = assembled(runs.options | options, ALONE)[1].built.model.state_dict()
    runs.train(**options)
    moved = {name: float((tensor - start[name]).abs().max()) for name, tensor in runs.latest()["state_dict"].items()}
    names = "text_projection", "visual.proj", "visual.transformer.resblocks.1.mlp.c_fc.weight", "visual.conv1.weight"
    assert [moved[name] for name in names] == pytest.approx([1e-3, 1e-4, 5e-5, 1.25e-5], rel=0.01)


@pytest.mark.parametrize("library", ["open_clip", "transformers"])
def test_lora_changes_attention_and_mlp_weights_by_its_rank_and_is_stored_merged(runs, tmp_path, library, logged):
    runs.options |= {"lora_rank": 2, "lock_text": True, "lr": 1e-2}
    runs.options |= {"model": tiny_transformers_model(tmp_path, "clip")} if library == "transformers" else {}
    start = assembled(runs.options | {"lora_rank": None}, ALONE)[1].built.model.state_dict()
    folder = runs.train().folder
    changes = {name: runs.latest()["state_dict"][name] - tensor for name, tensor in start.items()}
    in_blocks = {
        name: change
        for name, change in changes.items()
        if change.any() and "proj" not in name.split(".")[0] + name[-5:]
    }
    matrices = {
        n for n, t in start.items() if t.ndim == 2 and n.startswith("vis") and ("resblocks" in n or "layers" in n)
    }
    assert in_blocks.keys() - {"logit_scale"} == matrices
    assert any("in_proj" in n or "q_proj" in n for n in matrices)
    assert {int(torch.linalg.matrix_rank(changes[name], atol=1e-5)) for name in matrices} == {2}
    assert any("with adapters of rank 2" in line for line in logged)

    live = assembled(runs.options | {"name": "run"}, ALONE)[1].built
    inputs = [picture(0)], [caption(0)]
    torch.testing.assert_close(
        embed(clipmill.load(folder), *inputs), embed((live.model, live.transform, live.tokenizer), *inputs)
    )


def test_a_pretrained_model_gets_a_gentler_rate_unless_told_otherwise(runs, cli, tmp_path):
    def plan(**options):
        [found] = cli(*runs.words(dry_run=True, json=True, **{"lr": None, "warmup": None, "max_steps": 100} | options))
        return found["lr"], found["warmup"], found["loss"]

    siglip = tiny_transformers_model(tmp_path, "siglip")
    assert plan() == (5e-4, 10000, "clip")
    assert plan(model=siglip) == (1e-5, 5, "siglip")
    assert plan(model=siglip, lr=5e-4, warmup=7, no_siglip=True) == (5e-4, 7, "clip")


def test_distillation_has_open_clips_gradients_and_the_teachers_own_inputs(runs, tmp_path):
    name = tiny_model(tmp_path, TINY_VIT | {"image_size": 24}, TINY_TEXT | {"context_length": 9}, embed_dim=6)
    teacher, _, normalize = open_clip.create_model_and_transforms(name, image_mean=(0.2,) * 3)
    settings = (tmp_path / "open_clip_config.json").read_text()[:-1] + ', "preprocess_cfg": {"mean": [0.2, 0.2, 0.2]}}'
    (tmp_path / "open_clip_config.json").write_text(settings)
    torch.save(teacher.state_dict(), tmp_path / "teacher.pt")
    options = runs.options | {"distill_model": name, "distill_pretrained": tmp_path / "teacher.pt", "accum_freq": 3}

    _, _, loader = assembled(options, ALONE)
    rows = [
        theirs for (_, theirs), _ in read_rows(loader.source, loader.sampler, 0, range(12), loader.transform.sample)
    ]
    images = torch.stack([normalize(Image.fromarray(crop.numpy())) for crop, _, _ in rows])
    with torch.no_grad():
        taught = teacher(images, open_clip.get_tokenizer(name)([text for _, text, _ in rows]))
    student = Reference(runs.options)
    loss = sum(DistillClipLoss()(*student.outputs(0), *taught))
    loss.backward()
    expected = loss.item(), {name: parameter.grad for name, parameter in student.model.named_parameters()}
    assert_same_gradients(engine_gradients([options])[0], expected)
    with pytest.raises(clipmill.InputError, match=r"teacher .* has random weights"):
        runs.train(distill_model=name)


def test_joined_encoders_are_transformers_dual_encoder_and_skip_padding(runs, tmp_path):
    options = runs.options | tiny_encoders(tmp_path) | {"max_seq_length": 36}
    plan, parts, loader = assembled(options, ALONE)
    [[batch]], model = first_batches(plan, loader, ALONE), parts.built.model
    buckets = [tokens for name, tokens in batch.items() if name.startswith("bucket/")]
    assert sum(tokens.numel() for tokens in buckets) < 0.6 * 12 * 36

    theirs = transformers.VisionTextDualEncoderModel.from_vision_text_pretrained(
        tmp_path / "vision", tmp_path / "text", projection_dim=8
    )
    torch.testing.assert_close(model.text_model.state_dict(), theirs.text_model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.vision_model.state_dict(), theirs.vision_model.state_dict(), rtol=0, atol=0)
    theirs.load_state_dict(model.state_dict())
    texts = [
        text for (_, text, _), _ in read_rows(loader.source, loader.sampler, 0, range(12), loader.transform.sample)
    ]
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "text")(texts, padding=True, return_tensors="pt")
    pixels = (batch["images"].permute(0, 3, 1, 2) / 255 - 0.4) / 0.5
    expected = theirs(**inputs, pixel_values=pixels, return_loss=True).loss
    torch.testing.assert_close(parts.update.grad_cache([batch], 0), expected.detach())


def test_encoders_without_a_pooled_vector_train_and_their_export_is_refused_by_name(runs, cli, tmp_path):
    folder = runs.train(max_steps=2, max_train_samples=30, **tiny_encoders(tmp_path, "distilbert", "resnet")).folder
    assert runs.latest()["run"]["data"]["samples"] == 30
    assert embed(clipmill.load(folder), [picture(0)], ["a dog"])[1].shape == (1, 8)
    assert "cannot hold a resnet encoder" in cli(
        "export", folder, "--format", "transformers", "-o", tmp_path / "o", fails=2
    )
    words = runs.words("early", export="native", **tiny_encoders(tmp_path, "distilbert", "resnet"))
    assert "--export native would fail" in cli(*words, fails=2)
    assert not runs.saved_steps("early")


def test_buckets_keep_every_token_in_order():
    lengths = torch.randint(1, 41, (50,), generator=torch.Generator().manual_seed(0))
    tokens = torch.where(torch.arange(40) < lengths[:, None], torch.arange(1, 51)[:, None], 0)
    for most in (1, 3, 9):
        *buckets, order = bucket_captions(tokens, 0, most).values()
        padded = [torch.nn.functional.pad(bucket, (0, 40 - bucket.shape[1])) for bucket in buckets]
        assert len(buckets) == min(most, 5)
        assert torch.equal(torch.cat(padded)[order], tokens)
