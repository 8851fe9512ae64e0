"""CLIPSelf, RegionCLIP and DenseVLM, against their formulas."""

import json
import math
import random
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import clipmill
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve
from clipmill.distributed import World
from clipmill.engine.grad_cache import GradCache
from clipmill.options.yaml_files import read_options, shipped_config
from clipmill.recipes.regions import demos as demo
from clipmill.recipes.regions.panoptic import REGION_METRICS
from clipmill.recipes.regions.teachers import Teacher
from clipmill.recipes.regions.transform import GridCells, canvas_of, crops_of, enlarged, grid_shapes
from clipmill.report.gallery import read_gallery
from clipmill.run import demo_run
from clipmill.shards.writer import write_shards
from tests.support.gradients import assembled, assert_same_gradients, engine_gradients, first_batches
from tests.support.processes import on_ranks
from tests.support.published import tiny_transformers_model
from tests.support.regions import TINY_EVA, coco_scenes, edited, padded_crop, region_job, weighted_model
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, encode, picture

CPU = World(torch.device("cpu"))
RECIPES = ["clipself", "regionclip", "densevlm"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return {recipe: region_job(recipe, tmp_path_factory.mktemp(recipe)) for recipe in RECIPES}


@pytest.fixture(scope="module")
def panoptic(tmp_path_factory):
    return coco_scenes(tmp_path_factory.mktemp("val"), train=0, val=3)[1]


def first_batch(options):
    plan, parts, loader = assembled(options, CPU)
    return parts, first_batches(plan, loader, CPU)[0][0]


def normalised(loaded, pictures):
    settings = loaded.model.visual.preprocess_cfg
    return ((pictures / 255 - torch.tensor(settings["mean"])) / torch.tensor(settings["std"])).permute(0, 3, 1, 2)


def pooled(loaded, batch, side=24):
    images = normalised(loaded, batch["images"])
    images = images if side == 24 else F.interpolate(images, (side, side), mode="bicubic")
    dense, boxes = loaded.dense(), [side * batch["boxes"][batch["pictures"] == n] for n in range(len(images))]
    return dense.pool_boxes(dense(images), boxes)


@torch.no_grad()
def class_vectors(loaded, names):
    return loaded.model.encode_text(loaded.tokenizer([f"a photo of a {name}." for name in names]), normalize=True)


def assert_engine_agrees(options, student, loss):
    loss.backward()
    expected = {name: p.grad for name, p in student.model.named_parameters() if ".resblocks." in name}
    expected = {name: gradient for name, gradient in expected.items() if gradient is not None}
    assert_same_gradients(engine_gradients([options])[0], (loss.item(), expected), 1e-4)


def test_clipself_follows_its_formula(runs, jobs):
    options = runs.options | jobs["clipself"]
    batch, student = first_batch(options)[1], clipmill.load(options["model"])
    with torch.no_grad():
        targets = student.model.encode_image(normalised(student, batch["crops"]))
    assert_engine_agrees(options, student, (1 - F.cosine_similarity(pooled(student, batch), targets)).mean())


def test_regionclip_follows_its_formula(runs, jobs):
    options = runs.options | jobs["regionclip"] | {"federated_classes": 1, "global_batch_size": 2, "max_boxes": 2}
    batch, student = first_batch(options)[1], clipmill.load(options["model"])
    names = [each["name"] for each in json.loads(options["train_data"].read_text())["categories"]]
    logits = student.model.logit_scale.exp().item() * pooled(student, batch) @ class_vectors(student, names).T
    each = F.binary_cross_entropy_with_logits(logits, F.one_hot(batch["labels"], 6).float(), reduction="none")
    assert_engine_agrees(options, student, each[:, batch["labels"].unique()].sum(1).mean())


def test_densevlm_follows_its_formula_and_things_ignore_the_students_stuff(runs, jobs, tmp_path):
    options = runs.options | jobs["densevlm"] | {"class_names": None, "thing_classes": 3}
    batch = first_batch(runs.options | jobs["densevlm"])[1]
    student, teacher = clipmill.load(options["model"]), clipmill.load(options["distill_model"])
    with torch.no_grad():
        seen = pooled(teacher, batch, side=25)
    own, theirs = F.normalize(torch.randn(6, 16, generator=torch.Generator().manual_seed(0))), seen[::7][:6]
    for name, rows in (("class_embeddings", own), ("teacher_class_embeddings", theirs)):
        np.save(options.setdefault(name, tmp_path / f"{name}.npy"), rows.numpy())
    a, b = 100 * seen @ theirs.T, 100 * pooled(student, batch) @ own.T
    is_kept, is_thing = a.softmax(1).amax(1) > 0.6, a.argmax(1) < 3
    assert (is_kept & is_thing).any()
    assert (is_kept & ~is_thing).any()
    assert not is_kept.all()

    def mean_divergence(rows, count):
        p, log_q = a[rows, :count].softmax(1), b[rows, :count].log_softmax(1)
        return (torch.xlogy(p, p) - p * log_q).sum(1).mean()

    loss = mean_divergence(is_kept & is_thing, 3) + mean_divergence(is_kept & ~is_thing, 6)
    assert_engine_agrees(options, student, loss)

    parts, batch = first_batch(options)
    objective = parts.method.objective
    before = objective(prepared := objective.prepare(batch)).sums
    objective.student_classes[3:] *= -1
    after = objective(prepared).sums
    assert after["things"] == before["things"]
    assert after["stuff"] != before["stuff"]


def test_densevlm_loses_nothing_to_a_teacher_that_is_the_student(runs, jobs):
    options = runs.options | jobs["densevlm"] | {"distill_model": None, "teacher_view": "dense"}
    assert engine_gradients([options | {"confidence_threshold": 0}])[0][0] == pytest.approx(0, abs=1e-6)


def test_the_grids_are_the_published_ones_and_their_cells_tile_the_picture():
    assert len(set(grid_shapes(6, finer=False))) == 24
    assert len(set(grid_shapes(6, finer=True))) == 17
    pixels = np.zeros((30, 60, 3), np.uint8)
    boxes = GridCells([(2, 3)], 20)(None, pixels, random.Random(0)).boxes
    assert sorted(boxes.tolist()) == [[x, y, x + 20, y + 15] for x in (0, 20, 40) for y in (0, 15)]
    assert len(np.unique(GridCells([(6, 6)], 20)(None, pixels, random.Random(0)).boxes, axis=0)) == 20


def test_canvases_and_crops_are_pillows():
    image = picture(3, (60, 30))
    pixels, expected = np.array(image), np.zeros((40, 40, 3))
    expected[:20] = image.resize((40, 20), Image.Resampling.BICUBIC)
    assert np.abs(canvas_of(pixels, 40).numpy() - expected).max() <= 2
    boxes = enlarged(np.array([[0, 4, 8, 28], [20, 10, 60, 18]], np.float32), 1.5)
    assert boxes.tolist() == [[-2, -2, 10, 34], [10, 8, 70, 20]]
    for crop, box in zip(crops_of(pixels, boxes, (16, 16)), boxes, strict=True):
        assert np.abs(crop.numpy().astype(int) - padded_crop(image, box, 16)).max() <= 2


def one_picture_has_boxes(job):
    def change(document):
        document["annotations"] = [each for each in document["annotations"] if each["image_id"] == 1]

    path = edited(job["train_data"], change, "sparse.json")
    return {"train_data": path, "data_root": path.parents[1] / "train", "global_batch_size": 14}


@pytest.mark.slow
def test_a_batch_or_a_rank_without_regions_gives_a_zero_that_trains_on(runs, jobs):
    none = {"regions": "proposals", "min_box_size": 99}
    cases = [
        jobs["clipself"] | none,
        jobs["densevlm"] | none,
        jobs["densevlm"] | {"confidence_threshold": 1 - 1e-9},
        jobs["regionclip"] | one_picture_has_boxes(jobs["regionclip"]) | {"global_batch_size": 4, "seed": 1},
        jobs["clipself"] | one_picture_has_boxes(jobs["clipself"]) | {"regions": "proposals"},
    ]
    cases = [runs.options | case | {"accum_freq": 2} for case in cases]
    first, second = on_ranks(2, engine_gradients, cases)
    torch.testing.assert_close([each[:2] for each in first], [each[:2] for each in second], rtol=0, atol=0)
    *empty, sparse = first
    for loss, gradients, _ in empty:
        assert loss == 0
        assert gradients
        assert not any(gradient.any() for gradient in gradients.values())
    assert_same_gradients(sparse, engine_gradients(cases[-1:])[0], 1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_never_waits_for_the_device(runs, jobs, recipe):
    """The meta device has no values to give the host."""
    plan, parts, loader = assembled(runs.options | jobs[recipe], CPU)
    objective, [[batch]] = parts.method.objective.to("meta"), first_batches(plan, loader, CPU)
    vars(objective).update({name: t.to("meta") for name, t in vars(objective).items() if torch.is_tensor(t)})
    if recipe != "regionclip":
        objective.teacher.towers.to("meta")
    grad_cache = GradCache(objective, World(torch.device("meta")), plan.split, torch.float32, 0)
    assert grad_cache([{name: tensor.to("meta") for name, tensor in batch.items()}], 0).is_meta


def test_a_run_in_which_no_region_counts_says_so(runs, jobs, logged):
    runs.train(**jobs["clipself"], regions="proposals", min_box_size=99, max_steps=12, global_batch_size=1)
    assert set(runs.series().values()) == {0}
    assert any("exactly zero since step 1" in line for line in logged)


@pytest.mark.parametrize(
    ("options", "trained"),
    [({"lora_rank": 2}, ".parametrizations."), ({"unfreeze_blocks": 0}, "visual.head.proj")],
    ids=["lora", "projection"],
)
def test_the_usual_options_choose_other_parts_to_train(runs, jobs, tmp_path, options, trained):
    model = weighted_model(tmp_path, TINY_CONVNEXT)
    _, parts, _ = assembled(runs.options | jobs["regionclip"] | options | {"model": model}, CPU)
    names = [name for name, parameter in parts.built.model.named_parameters() if parameter.requires_grad]
    assert names
    for name in names:
        assert trained in name


@pytest.mark.parametrize("recipe", ["clipself", "densevlm"])
def test_teachers_run_once_a_step_without_gradients_and_on_real_regions_alone(runs, jobs, recipe):
    options = jobs[recipe] | one_picture_has_boxes(jobs[recipe]) | {"regions": "proposals", "accum_freq": 2}
    plan, parts, loader = assembled(runs.options | options | {"max_boxes": 20, "fast_towers": False}, CPU)
    [batches], calls, teacher = first_batches(plan, loader, CPU), [], parts.method.objective.teacher
    stem = teacher.built.model.visual.conv1
    stem.register_forward_pre_hook(lambda _, inputs: calls.append((len(inputs[0]), torch.is_grad_enabled())))
    parts.update(batches, 0, 1e-3)
    boxes = len(json.loads(options["train_data"].read_text())["annotations"])
    assert calls == [(boxes if recipe == "clipself" else 1, False)]
    assert isinstance(teacher, Teacher)
    assert stem not in set(parts.method.objective.modules())


@pytest.mark.parametrize("vision", [TINY_EVA, TINY_RESNET, TINY_CONVNEXT], ids=["eva02", "resnet", "convnext"])
def test_only_the_blocks_that_the_cells_pass_through_change(runs, jobs, tmp_path, vision):
    runs.options |= jobs["clipself"] | {"model": weighted_model(tmp_path / "model", vision), "det_image_size": 64}
    launch = partial(runs.finish, ranks=2) if vision is TINY_EVA else runs.train
    launch(max_steps=2, global_batch_size=2, max_boxes=2, precision="amp_bf16")
    start, trained = clipmill.load(runs.options["model"]).model, runs.latest()["state_dict"]
    changed = {name for name, tensor in start.state_dict().items() if not torch.equal(tensor, trained[name])}
    in_blocks = {name for name, _ in start.named_parameters() if "visual.layer" in name or ".blocks." in name}
    assert changed == {name for name in in_blocks if not any(f"blocks.1.attn.{x}_proj" in name for x in "qk")}
    assert all(map(math.isfinite, runs.series().values()))


def test_a_run_evaluates_exports_and_draws_the_blend_but_keeps_the_student(runs, jobs, panoptic, cli):
    runs.options |= jobs["clipself"] | {"val_data": panoptic, "max_steps": 4, "lr": 3e-2, "eval_every_steps": 2}
    runs.train("plain")
    runs.train(alpha=0.5, stop_after_step=1)
    folder = runs.train(alpha=0.5, export="native").folder
    runs.assert_same_bits("run", "plain")
    lines = [line for line in runs.lines() if "loss" not in line]
    assert [list(line) for line in lines] == [["step", *(f"eval/{name}" for name in REGION_METRICS)]] * 3
    raw = [line for line in runs.lines("plain") if "loss" not in line][-1]
    scored = cli("eval", folder, "--data", panoptic, "--json", "--workers", 0, "--alpha", 0, 0.5, 1)
    for line, result in zip([lines[0], lines[-1], raw], scored, strict=True):
        assert [line[f"eval/{name}"] for name in REGION_METRICS] == list(result["metrics"].values())[:-1]
    assert raw != lines[-1] != lines[0]

    start, student = clipmill.load(runs.options["model"]).model.state_dict(), runs.latest()["state_dict"]
    for alpha, expected in ((0, start), (1, student)):
        torch.testing.assert_close(clipmill.load(folder, alpha=alpha).model.state_dict(), expected, rtol=0, atol=0)
    halfway = {name: (tensor + student[name]) / 2 for name, tensor in start.items()}
    torch.testing.assert_close(clipmill.load(folder / "export").model.state_dict(), halfway)

    gallery = read_gallery(folder, 4)
    assert len(gallery.cards) == 3
    assert all(line.colour is not None for card in gallery.cards for line in card.lines)
    assert "before and after" in (folder / "report.html").read_text()
    [sample, *_] = cli("samples", folder, "--step", 1, "--json")
    assert sample["width"] == 48
    assert 0 < len(sample["boxes"]) <= 4


def test_a_stored_gallery_keeps_its_colour_keys(tmp_path, cli):
    stored = Path(__file__).parents[1] / "stored"
    shutil.copytree(stored / "version-1/run", tmp_path / "run")
    shutil.copy(stored / "version-2/gallery.json", tmp_path / "run")
    cli("report", tmp_path / "run", "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert 'class="cards wide"' in page
    assert re.search(r'<i style="background: #f22424"></i>\s*<span dir="auto">&lt;b&gt;: 1%', page)


def test_a_run_from_bare_weights_keeps_them_as_its_teacher(runs, jobs, tmp_path):
    weighted_model(tmp_path / "other", seed=2)
    runs.options |= jobs["clipself"] | {"max_steps": 2, "global_batch_size": 2}
    runs.train("pretrained", pretrained=tmp_path / "other/open_clip_model.safetensors")
    runs.train(resume=tmp_path / "other/open_clip_model.safetensors", stop_after_step=1)
    runs.train()
    runs.assert_same_bits("run", "pretrained")


def test_a_resumed_run_refuses_another_teacher_than_its_starting_model(runs, jobs, tmp_path):
    runs.options |= jobs["clipself"] | {"model": weighted_model(tmp_path / "model"), "lora_rank": 2, "alpha": 0.5}
    runs.train(stop_after_step=1)
    weighted_model(tmp_path / "model", seed=1)
    with pytest.raises(clipmill.InputError, match="no longer has the weights"):
        runs.train()


def test_pictures_without_captions_will_do_in_a_bucket_a_folder_or_a_table(
    runs, jobs, tmp_path, bucket, classes, panoptic
):
    write_shards(tmp_path / "shards", ((f"{n}", {"png": encode(picture(n))}) for n in range(6)), shard_size=3)
    bucket.upload(tmp_path / "shards", "shards")
    (tmp_path / "table.csv").write_text("image\n" + "".join(f"{path}\n" for path in sorted(classes.glob("fox/*"))))
    data = [f"{bucket.url}/shards", classes, tmp_path / "table.csv", jobs["densevlm"]["train_data"]]
    teacher = {"distill_model": tiny_transformers_model(tmp_path / "teacher", "siglip"), "teacher_view": "crops"}
    runs.options["val_data"] = f"{bucket.upload(panoptic.parents[1], 'coco')}/annotations/{panoptic.name}"
    runs.train(**jobs["densevlm"] | teacher | {"train_data": data, "max_steps": 1, "confidence_threshold": 0})
    assert runs.latest()["run"]["data"]["samples"] == 6 + 23 + 3 + 14
    assert runs.series()[1] > 0
    assert list(runs.series(key="eval/mask_stuff_top1")) == [0, 1]


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("clipself", {"recipe": "contrastive"}, "--det-image-size belongs to --recipe clipself or"),
        ("clipself", {"federated_classes": 5}, "--federated-classes belongs to --recipe regionclip"),
        ("clipself", {"temperature": 1}, "--temperature belongs to --recipe supcon"),
        ("clipself", {"distill_model": "RN50"}, "--distill-model belongs to .* does not apply to --recipe clipself"),
        ("clipself", {"aug_cfg": "scale=(0.5,1)"}, "--aug-cfg does not apply"),
        ("clipself", {"regions": "proposals", "max_split": 3}, "--max-split has no effect"),
        ("clipself", {"model": "ViT-B-16-SigLIP"}, "its image tower is timm's vit_base_patch16_siglip_224"),
        ("clipself", {"lock_image": True}, "nothing to train"),
        ("regionclip", {"train_data": "."}, "--recipe regionclip needs boxes"),
        ("regionclip", {"class_embeddings": (5, 16)}, r"has 5 rows, but .* has 6 classes"),
        ("regionclip", {"class_embeddings": (6, 9)}, r"has rows of 9 numbers, but .* embeds in 16"),
        ("densevlm", {"teacher_class_embeddings": (10, 16)}, "but the teacher .* embeds in 12"),
        ("densevlm", {"thing_classes": 2}, "says which classes are things already"),
        ("densevlm", {"class_names": None, "train_data": "."}, "needs classes"),
    ],
)
def test_mistakes_are_refused_by_name(runs, jobs, tmp_path, recipe, options, message):
    for name in filter(lambda name: name.endswith("embeddings"), options):
        np.save(tmp_path / "rows.npy", np.ones(options[name]))
        options = {name: tmp_path / "rows.npy"}
    with pytest.raises(clipmill.InputError, match=message):
        runs.train(**jobs[recipe] | options)


def test_the_published_names_are_accepted(cli):
    [config] = cli(
        "train", "--method-type", "region_clip", "--train-image-root", "/pictures", "--print-config", "--json"
    )
    assert (config["recipe"], config["data_root"]) == ("regionclip", "/pictures")


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_examples_resolve_again_as_a_runs_own_file_does(recipe):
    config = resolve(merge_layers((recipe, read_options(shipped_config(f"recipes/{recipe}.yaml")))))
    assert config.recipe == recipe
    assert config.lr == 1e-5
    assert config.wd == 0.1
    assert config.warmup == 1000
    assert config.warmup_ratio is None
    assert resolve(merge_layers(("", config.model_dump()))) == config


def test_a_demo_makes_its_data_its_starting_model_and_its_teacher(cli, tmp_path, monkeypatch):
    for name, count in (("CLOSE_UPS", 64), ("TRAIN_SCENES", 16), ("UNSEEN_SCENES", 2)):
        monkeypatch.setattr(demo, name, count)
    monkeypatch.setattr(
        demo_run, "read_options", lambda path: read_options(path) | {"max_steps": 1, "global_batch_size": 2}
    )
    words = ["demo", "--recipe", "densevlm", "-o", tmp_path, "--json", "--max-steps", 1, "--global-batch-size", 2]
    [result] = cli(*words)
    assert list(result["box_things_top1"]) == ["0", "1"]
    assert (tmp_path / "data/teacher/checkpoints/step_1.pt").exists()
