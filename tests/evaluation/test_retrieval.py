import csv
import gzip
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import clipmill
from clipmill.distributed import World
from clipmill.evaluation import retrieval
from clipmill.evaluation.retrieval import Embeddings, recalls
from tests.support.processes import Job
from tests.support.runs import command
from tests.support.samples import WORDS, encode, picture, tar_bytes, write_tar
from tests.support.sizes import LargestTensor

QUIET = ["--json", "--workers", 0, "--device", "cpu", "--batch-size", 4]
# One to three captions an image; some are another image's too.
CAPTIONS = [[f"{WORDS[n % 13]} {WORDS[(n + k) % 7]}" for k in range(1 + n % 3)] for n in range(23)]


@torch.no_grad()
def dense(run, count=None, siglip=False, published=False):
    model, transform, tokenizer = clipmill.load(run)
    captions = CAPTIONS[:count]
    images = model.encode_image(torch.stack([transform(picture(n)) for n in range(len(captions))]), normalize=True)
    column = {text: images @ model.encode_text(tokenizer([text]), normalize=True)[0] for c in captions for text in c}
    scores = torch.stack([column[text] for own in captions for text in own], dim=1).numpy()
    owners = np.array([n for n, own in enumerate(captions) for _ in own])
    is_right = np.array([[text in own for texts in captions for text in texts] for own in captions])
    if published:
        is_right = np.arange(len(captions))[:, None] == owners
    by_image, by_caption = (np.argsort(-each, axis=1, kind="stable") for each in (scores, scores.T))
    metrics = {}
    for k in (1, 5, 10):
        metrics[f"image_retrieval_recall@{k}"] = np.mean(
            [is_right[row[:k], n].any() for n, row in enumerate(by_caption)]
        )
        metrics[f"text_retrieval_recall@{k}"] = np.mean([is_right[n, row[:k]].any() for n, row in enumerate(by_image)])
    mean = (metrics["image_retrieval_recall@1"] + metrics["text_retrieval_recall@1"]) / 2
    logits = model.logit_scale.exp() * torch.stack([column[own[0]] for own in captions], dim=1)
    if siglip:
        loss = -F.logsigmoid((2 * torch.eye(len(logits)) - 1) * (logits + model.logit_bias)).sum() / len(logits)
    else:
        loss = sum(F.cross_entropy(each, torch.arange(len(logits))) for each in (logits, logits.T)) / 2
    return metrics | {"mean_recall@1": mean, "main_metric": mean, "loss": loss.item()}


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """The same images and captions, in every form."""
    root, members = tmp_path_factory.mktemp("forms"), []
    (root / "folder").mkdir()
    for n, own in enumerate(CAPTIONS):
        members += [(f"{n:02}.png", encode(picture(n))), (f"{n:02}.txt", "\n".join(own).encode())]
        (root / "folder" / f"{n:02}.png").write_bytes(members[-2][1])
        (root / "folder" / f"{n:02}.txt").write_bytes(members[-1][1])
    write_tar(root / "benchmark" / "test" / "0.tar", members)
    (root / "benchmark" / "dataset_type.txt").write_text("retrieval\n")
    (root / "lines.tar.gz").write_bytes(gzip.compress(tar_bytes(members)))
    rows = [(f"folder/{n:02}.png", text) for n, own in enumerate(CAPTIONS) for text in own]
    with open(root / "rows.csv", "w", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])
    images = [{"id": name, "file_name": name} for name in dict(rows)]
    annotations = [{"image_id": name, "caption": text} for name, text in rows]
    (root / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return root


def small_blocks():
    retrieval.SCORES_IN_A_BLOCK, retrieval._LOSS_ROWS = 200, 5


@pytest.mark.parametrize("ranks", [None, 3])
def test_every_form_gives_the_dense_figures_on_any_ranks(run, forms, ranks):
    data = [word for name in ("benchmark", "rows.csv", "coco.json") for word in ("--data", forms / name)]
    job = Job(command, ["eval", run, *data, *QUIET], small_blocks, ranks=ranks)
    assert not any(job.wait()), job.stderr
    published, own = (pytest.approx(dense(run, published=each), 1e-5) for each in (True, False))
    assert published != own.expected
    assert [json.loads(line)["metrics"] for line in job.stdout.splitlines()] == [published, own, own]


def test_folders_compressed_tars_and_buckets_can_be_cut_short(run, forms, cli, bucket):
    data = [forms / "folder", forms / "lines.tar.gz", bucket.upload(forms / "benchmark", "set")]
    words = [word for path in data for word in ("--data", path)]
    lines = cli("eval", run, *words, "--caption-per-line", "--val-num-samples", 12, *QUIET)
    assert [line["metrics"] for line in lines] == [
        pytest.approx(dense(run, 12, published=each), 1e-5) for each in (False, False, True)
    ]


def test_a_stream_is_refused_and_the_task_can_be_forced(run, forms, cli):
    assert "is a stream" in cli("eval", run, "--val-data", "pipe:cat a.tar", fails=2)
    assert "--csv-label-key" in cli("eval", run, "--data", forms / "rows.csv", "--task", "classification", fails=2)


@pytest.mark.parametrize("siglip", [False, True])
def test_a_run_logs_its_own_loss_and_trains_the_same(runs, forms, siglip):
    folder = runs.train(val_data=forms / "rows.csv", siglip=siglip, eval_every_steps=4).folder
    runs.train("without", siglip=siglip)
    runs.assert_same_bits("run", "without")
    expected = dense(folder, siglip=siglip)
    for name in ("loss", "text_retrieval_recall@5"):
        series = runs.series(key=f"eval/val_{name}")
        assert list(series) == [0, 4, 8]
        assert series[8] == pytest.approx(expected[name], 1e-5)


@pytest.mark.parametrize(("value", "recall"), [(0.5, 5 / 100), (torch.nan, 0)])
def test_a_collapsed_model_scores_no_better_than_chance(value, recall):
    features, numbers = torch.full((100, 4), value), torch.arange(100)
    scores = recalls(Embeddings(features, features, numbers, numbers), World(torch.device("cpu")))
    assert scores["image_retrieval_recall@5"] == scores["text_retrieval_recall@5"] == recall


def test_memory_is_not_quadratic():
    features, numbers = F.normalize(torch.randn(6000, 4)), torch.arange(6000)
    gallery, world = Embeddings(features, features, numbers, numbers, numbers // 3), World(torch.device("cpu"))
    with LargestTensor() as largest:
        recalls(gallery, world)
        for bias in (None, torch.tensor(-10.0)):
            retrieval.loss(gallery, torch.tensor(10.0), bias, world)
    assert features.numel() < largest.elements < 6000**2 / 8


def test_fast_towers_give_the_stock_scores_and_bfloat16_nearly_so(runs, shards, cli):
    run = runs.train(max_steps=1).folder
    fast, stock, low = (
        cli("eval", run, "--data", shards, "--json", "--workers", 0, *words)[0]["metrics"]
        for words in ([], ["--no-fast-towers"], ["--precision", "amp_bf16"])
    )
    assert fast == pytest.approx(stock, rel=1e-5)
    assert low["loss"] != fast["loss"]
    assert low["loss"] == pytest.approx(fast["loss"], rel=0.02)
