"""The twelve figures, against a plain computation with Pillow and torchvision."""

import json
import shutil
from collections import defaultdict
from statistics import fmean

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.functional import resize

import clipmill
from clipmill.recipes.regions.panoptic import REGION_METRICS, region_scores
from tests.support.processes import Job
from tests.support.regions import coco_scenes, edited, padded_crop, weighted_model
from tests.support.runs import command


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("panoptic")
    return weighted_model(folder / "model"), *coco_scenes(folder)


def embeddings_by_hand(model, panoptic):
    """Of each segment: its category, and its three embeddings on a canvas of the scenes' own size."""
    loaded, document = clipmill.load(model), json.loads(panoptic.read_text())
    dense, things = loaded.dense(), {each["id"] for each in document["categories"] if each["isthing"]}
    for annotation in document["annotations"]:
        image = Image.open(panoptic.parents[1] / "val" / annotation["file_name"].replace("png", "jpg"))
        ids = np.asarray(Image.open(panoptic.with_suffix("") / annotation["file_name"])) @ [1, 256, 65536]
        cells = dense(dense.canvas(image, 48)[0][None])
        for segment in annotation["segments_info"]:
            (x, y, w, h), (rows, columns) = segment["bbox"], np.nonzero(ids == segment["id"])
            box = seen = columns.min(), rows.min(), columns.max(), rows.max()
            if segment["category_id"] in things:
                box, seen = (x, y, x + w, y + h), (x - w / 4, y - h / 4, x + 5 * w / 4, y + 5 * h / 4)
            mask = torch.from_numpy(ids == segment["id"])[None].float()
            selected = resize(mask, [12, 12], Image.Resampling.BICUBIC, antialias=False)[0] > 0
            by_box = dense.pool_boxes(cells, [torch.tensor([box])])[0]
            by_crop = loaded.model.encode_image(loaded.transform(padded_crop(image, seen, 16))[None])[0]
            ways = {"box": by_box, "mask": cells[0][:, selected].mean(1), "crop": by_crop}
            yield segment["category_id"] - 1, segment["category_id"] in things, ways


@torch.no_grad()
def test_the_figures_are_those_of_a_plain_computation_on_any_number_of_ranks(files, cli, tmp_path):
    model, _, panoptic, _ = files
    segments = list(embeddings_by_hand(model, panoptic))
    # Class means make the scores middling, where a random text tower would leave them near zero.
    by_class = [
        [F.normalize(w["mask"] + w["crop"], dim=0) for n, _, w in segments if n == label] for label in range(10)
    ]
    vectors = F.normalize(torch.stack([sum(own, torch.full((16,), 1e-3)) for own in by_class]))
    np.save(tmp_path / "classes.npy", 3 * vectors.numpy())
    hits = defaultdict(lambda: defaultdict(list))
    for label, is_thing, ways in segments:
        for way, embedding in ways.items():
            for k in (1, 5):
                name = f"{way}_{'things' if is_thing else 'stuff'}_top{k}"
                hits[name][label].append(label in (vectors @ embedding).topk(k).indices)
    expected = {name: fmean(map(fmean, classes.values())) for name, classes in hits.items()}

    words = ["eval", model, "--data", panoptic, "--det-image-size", 48, "--json", "--workers", 0]
    words += ["--val-class-embeddings", tmp_path / "classes.npy", "--batch-size", 2]
    [line] = cli(*words)
    assert line["metrics"] == pytest.approx(expected | {"main_metric": expected["box_things_top1"]})
    assert len(expected) == 12
    assert len(set(expected.values())) > 4
    job = Job(command, words, ranks=2)
    assert not any(job.wait())
    assert json.loads(job.stdout) == line


def test_an_oracle_scores_fully_and_repeating_a_class_changes_nothing():
    labels, is_thing = torch.tensor([0, 0, 1, 2, 3, 3]), np.array([True, True, False, False, True])

    def scores(places, rows=slice(None)):
        ways = dict.fromkeys(("box", "mask", "crop"), places[rows])
        return region_scores(labels[rows], ways, is_thing, list(REGION_METRICS))

    assert scores(0 * labels) == dict.fromkeys(REGION_METRICS, 1)
    places = torch.tensor([0, 4, 5, 0, 0, 1])
    assert scores(places) == scores(places, [0, 1, 0, 1, 0, 1, 2, 3, 4, 5])
    assert list(scores(places).values())[:4] == [0.25, 0.5, 0.75, 1]


def test_names_are_embedded_with_the_templates_and_an_instance_file_gives_boxes_and_crops(files, cli, tmp_path):
    model, instances, _, _ = files
    loaded, names = clipmill.load(model), [each["name"] for each in json.loads(instances.read_text())["categories"]]
    with torch.no_grad():
        prompts = (loaded.tokenizer([start + name for name in names]) for start in ("a ", "the "))
        np.save(tmp_path / "c.npy", sum(loaded.model.encode_text(each, normalize=True) for each in prompts).numpy())
    words = ["eval", model, "--data", instances, "--det-image-size", 24, "--json", "--workers", 0]
    [line] = cli(*words, "--template", "a {c}", "the {c}")
    assert [line] == cli(*words, "--val-class-embeddings", tmp_path / "c.npy")
    assert list(line["metrics"])[:-1] == [f"{way}_things_top{k}" for way in ("box", "crop") for k in (1, 5)]


def test_faults_of_the_data_are_named(files, cli, tmp_path, logged):
    model, _, original, _ = files
    shutil.copytree(original.parents[1], tmp_path / "coco")
    panoptic = tmp_path / "coco/annotations" / original.name
    words = ["eval", model, "--data", panoptic, "--det-image-size", 16, "--workers", 0]
    for shape, message in (((9, 16), "has 9 rows, but"), ((10, 7), "rows of 7 numbers, but the model embeds in 16")):
        np.save(tmp_path / "c.npy", np.ones(shape))
        assert message in cli(*words, "--val-class-embeddings", tmp_path / "c.npy", fails=2)
    assert "--val-segm-root says where" in cli(*words, "--val-segm-root", tmp_path, fails=2)
    assert "No segment" in cli(*words, "--min-box-size", 100, fails=2)

    Image.new("RGB", (9, 9)).save(panoptic.with_suffix("") / "000001.png")
    Image.new("RGB", (24, 48)).save(tmp_path / "coco/val/000002.jpg")
    edited(panoptic, lambda document: document["annotations"][2]["segments_info"][0].update(id=5), panoptic.name)
    cli(*words)
    [report] = [message for message in logged if "3 of 5 images are left out" in message]
    for part in ("it is 9 x 9", "drawn on 48 x 48", "has no segment 5"):
        assert part in report
