"""Retrieval where a query has several right answers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import clipmill
from clipmill.distributed import World
from clipmill.evaluation.retrieval import Embeddings, RetrievalTask, recalls
from tests.losses.test_losses import dense_with_groups
from tests.support.catalogue import catalogue_rows, write_table
from tests.support.samples import picture

ROWS = catalogue_rows()
QUIET = ["--json", "--workers", 0, "--device", "cpu"]
CPU = World(torch.device("cpu"))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("catalogue") / "all.csv", ROWS)


def by_definition(scores, rows):
    """`scores[image][text]`, and an (image, text, group) for each caption."""
    right = {(image, text) for image, _, group in rows for _, text, other in rows if group == other}
    images, texts, shares = range(len(scores)), [text for _, text, _ in rows], {}
    for k in (1, 5, 10):
        tops = [[(i, t) for i in sorted(images, key=lambda i: -scores[i][t])[:k]] for t in texts]
        shares[f"image_retrieval_recall@{k}"] = sum(not right.isdisjoint(top) for top in tops) / len(tops)
        tops = [[(i, t) for t in sorted(texts, key=lambda t: -scores[i][t])[:k]] for i in images]
        shares[f"text_retrieval_recall@{k}"] = sum(not right.isdisjoint(top) for top in tops) / len(tops)
    return shares


@given(st.lists(st.tuples(*[st.integers(0, 15)] * 3), min_size=1, max_size=30))
def test_recalls_follow_the_definition(drawn):
    columns = [torch.tensor(column).unique(return_inverse=True)[1] for column in zip(*drawn, strict=True)]
    draws = torch.Generator().manual_seed(len(drawn))
    images, texts = (torch.randint(-2, 3, (int(c.max()) + 1, 3), generator=draws).float() for c in columns[:2])
    found = recalls(Embeddings(images, texts, *columns), CPU)
    expected = by_definition((images @ texts.T).tolist(), torch.stack(columns, 1).tolist())
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_perfect_model_of_a_catalogue_scores_full_marks():
    photos, products = torch.arange(36), torch.arange(36) // 3
    embeddings = Embeddings(F.one_hot(products).float(), torch.eye(12), photos, products)
    assert recalls(embeddings, CPU)["mean_recall@1"] == pytest.approx(1 / 3)
    assert recalls(embeddings._replace(group_of=photos), CPU)["mean_recall@1"] == 1


@torch.no_grad()
def test_eval_counts_a_group_as_a_hit_and_data_with_a_key_is_still_same_group_recall(run, table, cli):
    model, transform, tokenizer = clipmill.load(run)
    images = model.encode_image(torch.stack([transform(picture(n)) for n in range(36)]), normalize=True)
    texts = model.encode_text(tokenizer([row["title"] for row in ROWS[::3]]), normalize=True)
    expected = by_definition((images @ texts.T).tolist(), [(n, n // 3, n // 6) for n in range(36)])
    loss = dense_with_groups(torch.arange(36) // 6, images, texts.repeat_interleave(3, 0), model.logit_scale.exp())
    for data in (["--val-data", table], ["--data", table, "--task", "retrieval"]):
        [line] = cli("eval", run, *data, "--group-key", "brand", *QUIET)
        assert {name: line["metrics"][name] for name in expected} == pytest.approx(expected)
        assert line["metrics"]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    [line] = cli("eval", run, "--data", table, "--group-key", "brand", *QUIET)
    assert "group_recall@1" in line["metrics"]
    assert "brand" in cli("eval", run, "--val-data", table, "--group-key", "brnad", *QUIET, fails=2)


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_best_checkpoint_that_the_published_definition_chose_is_chosen_again(runs, table, monkeypatch, ranks):
    metric = "eval/val_mean_recall@1"
    options = {"train_data": table, "val_data": table, "best_metric": metric, "ema_decay": 0.5, "max_steps": 6}
    options |= {"eval_every_steps": 1, "save_every_steps": 1, "keep_checkpoints": 0, "lr": 1e-2}
    runs.train("whole", **options)
    with monkeypatch.context() as patch:
        patch.setattr(RetrievalTask, "right_answers", None)
        runs.train(**options, stop_after_step=4)
    assert runs.series(key=metric)[3] < runs.series("whole", metric)[3]
    if ranks:
        runs.finish(ranks=ranks, fsdp=True, **options)
    else:
        runs.train(**options)
        runs.assert_same_bits("run", "whole")
    for name in (metric, "eval/ema_val_mean_recall@1"):
        assert runs.series(key=name) | {0: 0} == pytest.approx(runs.series("whole", name) | {0: 0})
    best = [torch.load(runs.checkpoints(name) / "best.pt", weights_only=True)["step"] for name in ("run", "whole")]
    assert best[0] == best[1]
