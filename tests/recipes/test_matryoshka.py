import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import clipmill
from clipmill.errors import InputError
from clipmill.evaluation.encoder import Encoder
from tests.support.gradients import Reference, assert_same_gradients, engine_gradients
from tests.support.processes import on_ranks
from tests.support.published import embed
from tests.support.samples import CLASSES, picture, tiny_coca

DIMS = [4, 8]  # of 16


def dense(options, siglip=False, distills=False, has_groups=False):
    """The loss and gradients of open_clip's model, from whole matrices of logits. It is its own teacher."""
    reference = Reference(options | {"siglip": siglip})
    tokens = []
    reference.model.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[1]))
    images, texts, scale, *bias = reference.outputs(0)
    matches = (tokens[0][:, None] == tokens[0]).all(-1).float() if has_groups else torch.eye(len(images))
    assert (matches.sum() > len(images)) == has_groups
    teacher, loss = (scale * images @ texts.T).detach(), 0
    for width in (*DIMS, 16):
        logits = scale * F.normalize(images[:, :width]) @ F.normalize(texts[:, :width]).T
        if siglip:
            loss -= F.logsigmoid((2 * matches - 1) * (logits + bias[0])).sum() / len(images) / 3
        else:
            loss += (
                sum(F.cross_entropy(each, matches / matches.sum(1, keepdim=True)) for each in (logits, logits.T)) / 6
            )
        if distills:
            loss += (F.cross_entropy(logits, teacher.softmax(1)) + F.cross_entropy(logits.T, teacher.T.softmax(1))) / 6
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in reference.model.named_parameters()}


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_loss_and_gradients_equal_a_dense_formula(runs, tmp_path, ranks):
    rows = [f"{n}.png,{['a dog', 'two hats', 'a red boat', 'green', 'small'][n % 5]}" for n in range(13)]
    (tmp_path / "pairs.csv").write_text("\n".join(["image,caption", *rows]))
    for n in range(13):
        picture(n).save(tmp_path / f"{n}.png")
    plain = runs.options | {"global_batch_size": 13, "kept_graphs": 1, "train_data": tmp_path / "pairs.csv"}
    torch.save(Reference(plain).model.state_dict(), tmp_path / "start.pt")
    teacher = {"distill_model": plain["model"], "distill_pretrained": tmp_path / "start.pt"}
    cases = [  # with accumulation, the sigmoid loss takes the path without a replay of the images
        ({"accum_freq": 3}, dense(plain)),
        ({"accum_freq": 3, "siglip": True}, sigmoid := dense(plain, siglip=True)),
        ({"siglip": True}, sigmoid),
        ({"group_key": "caption"}, dense(plain, has_groups=True)),
        ({"accum_freq": 2, "siglip": True, "group_key": "caption"}, dense(plain, siglip=True, has_groups=True)),
        ({"accum_freq": 2, **teacher}, dense(plain, distills=True)),
    ]
    options = [plain | own | {"matryoshka_dims": DIMS} for own, _ in cases]
    for results in on_ranks(ranks, engine_gradients, options) if ranks else [engine_gradients(options)]:
        for (_, expected), result in zip(cases, results, strict=True):
            assert_same_gradients(result, expected, 1e-4)


def test_cocas_contrastive_loss_covers_each_width(runs, tmp_path):
    plain = runs.options | {"model": tiny_coca(tmp_path), "coca_caption_loss_weight": 0, "text_attention_mask": False}
    outputs = Reference(plain).outputs(0)
    losses = []
    for width in (2, 8):
        images, texts = (F.normalize(outputs[f"{side}_features"][:, :width]) for side in ("image", "text"))
        logits = outputs["logit_scale"] * images @ texts.T
        losses += [F.cross_entropy(each, torch.arange(12)).item() for each in (logits, logits.T)]
    [(loss, _, _)] = engine_gradients([plain | {"matryoshka_dims": 2}])
    assert loss == pytest.approx(sum(losses) / 4, rel=1e-5)


def test_each_width_is_scored_in_the_run_in_eval_and_in_the_card(runs, cli, classes, shards, monkeypatch):
    options = {"zeroshot_data": classes, "val_data": shards, "val_num_samples": 20, "export": "open_clip"}
    run = runs.train(matryoshka_dims=[8, 2], max_steps=2, **options).folder
    files = sorted(classes.glob("*/*.png"))
    prompts = [f"a photo of a {name.replace('_', ' ')}." for name in CLASSES]
    images, texts = embed(clipmill.load(run), list(map(Image.open, files)), prompts)
    labels = torch.tensor([CLASSES.index(file.parent.name) for file in files])
    passes, encode = [], Encoder.rows_of_images
    monkeypatch.setattr(Encoder, "rows_of_images", lambda *given: passes.append(given[1]) or encode(*given))
    [own] = cli("eval", run, "--data", classes, "--json", "--workers", 0)
    assert len(passes) == 1
    [asked] = cli("eval", run, "--data", classes, "--json", "--workers", 0, "--matryoshka-dims", 3)
    for line, suffix, width in ((own, "", 16), (own, "_dim8", 8), (own, "_dim2", 2), (asked, "_dim3", 3)):
        ranking = (images[:, :width] @ F.normalize(texts[:, :width]).T).argsort(descending=True)
        hits = [(ranking[:, :top] == labels[:, None]).any(1).double().mean().item() for top in (1, 5)]
        assert [line["metrics"][f"acc1{suffix}"], line["metrics"][f"acc5{suffix}"]] == pytest.approx(hits)
    assert runs.series(key="eval/zeroshot_top1_dim2")[2] == own["metrics"]["acc1_dim2"]
    assert list(runs.series(key="eval/val_mean_recall@1_dim8")) == [0, 2]
    card = (run / "export" / "README.md").read_text()
    assert "the leading 2, 8 dimensions" in card
    assert "zeroshot_top1_dim8: " in card


@pytest.mark.parametrize(("dims", "named"), [([4, 17], "17 is more than the 16"), ([16], "full width")])
def test_widths_that_the_model_cannot_use_are_refused(runs, dims, named):
    with pytest.raises(InputError, match=named):
        runs.train(matryoshka_dims=dims)
