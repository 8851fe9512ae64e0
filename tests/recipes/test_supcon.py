import json
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors

import clipmill
from clipmill.losses import by_rows
from clipmill.recipes.supcon.group_sampler import GroupSampler
from clipmill.recipes.supcon.loss import supcon_loss
from clipmill.shards.writer import write_shards
from tests.support.published import embed
from tests.support.samples import encode, picture

OUTFITS = {
    f"outfit {n}": {
        "section": "train" if n < 8 else "val",
        "gender": ["female", "male"][n % 2],
        "outfit": {f"{n}0{item}": "a shirt" for item in range(1 if n == 0 else 3)},
    }
    for n in range(12)
}


@pytest.fixture
def runs(runs):
    runs.options |= {"recipe": "supcon", "global_batch_size": None, "groups_per_batch": 4, "max_damaged_fraction": 0.5}
    return runs


@pytest.fixture
def outfits(tmp_path):
    for group in OUTFITS.values():
        for item in group["outfit"]:
            (path := tmp_path / "data/images" / group["gender"] / item[-1] / "deep" / f"{item}.JPG").parent.mkdir(
                parents=True, exist_ok=True
            )
            picture(int(item)).save(path, "PNG")
    (tmp_path / "data/outfits.json").write_text(json.dumps(OUTFITS), encoding="utf-8-sig")
    return tmp_path / "data/outfits.json"


def test_the_loss_and_its_gradient_are_the_dense_formulas_in_any_shares(monkeypatch):
    torch.manual_seed(0)
    features, groups = F.normalize(torch.randn(14, 5, dtype=torch.float64)).requires_grad_(), torch.arange(14) % 4
    terms = []
    for anchor in range(14):
        others = [n for n in range(14) if n != anchor]
        log_shares = (features[others] @ features[anchor] / 0.07).log_softmax(0)
        terms.append(-log_shares[groups[others] == groups[anchor]].mean())
    dense = torch.stack(terms).mean()
    monkeypatch.setattr(by_rows, "_LOGITS_AT_ONCE", 14 * 3)
    ours = sum(supcon_loss(features, groups, 0.07, rows) for rows in (range(2), range(2, 14)))
    torch.testing.assert_close(ours, dense)
    torch.testing.assert_close(*(torch.autograd.grad(loss, features) for loss in (ours, dense)))


@given(st.lists(st.integers(0, 9), min_size=2, max_size=8), st.integers(2, 4), st.integers(1, 5), st.integers(0, 99))
def test_a_plan_takes_distinct_items_of_each_group_in_turn_however_it_is_divided(extras, items, per_batch, seed):
    starts = np.cumsum([0, *(items + extra for extra in extras)])
    plan, size = GroupSampler(starts, items, items * per_batch, seed), items * per_batch
    refs = [ref for step in range(2 * len(extras)) for ref in plan.refs(step, range(size))]
    assert refs[:size] == plan.refs(0, range(1)) + plan.refs(0, range(1, size))
    slots = np.array([ref.record for ref in refs]).reshape(-1, items)
    groups = np.searchsorted(starts, slots, side="right") - 1
    assert (groups == groups[:, :1]).all()
    assert set(Counter(groups[:, 0]).values()) == {2 * per_batch}
    for group, extra in enumerate(extras):
        first_round = slots[groups[:, 0] == group][: (items + extra) // items]
        assert len(np.unique(first_round)) == first_round.size
    assert starts[groups[0, 0]] <= plan.substitute(refs[0], 0).record < starts[groups[0, 0] + 1]


def test_a_json_of_groups_trains_from_python_and_leaves_an_export_each_launch(runs, cli, outfits, logged):
    next(outfits.parent.rglob("301.JPG")).unlink()
    next(outfits.parent.rglob("502.JPG")).write_text("<html>")
    before, saved = sorted(outfits.parent.rglob("*")), []
    options = runs.options | {"train_data": outfits, "name": "run", "save_every_steps": 4, "lr": None, "max_steps": 12}
    first = clipmill.train(options | {"max_train_minutes": 1e-6}, on_save=saved.append)
    assert not first.finished
    assert clipmill.load(first.folder / "export")
    assert clipmill.train(options, on_save=saved.append).finished
    assert [path.name for path in saved] == [f"step_{step}.pt" for step in (1, 4, 8, 12)]
    assert sorted(outfits.parent.rglob("*")) == before

    used = runs.latest()["run"]
    assert [used["config"][key] for key in ("lr", "wd", "grad_clip_norm", "temperature")] == [1e-5, 0.01, 1, 0.07]
    assert used["data"]["samples"] == 20
    for name in runs.latest()["optimizer_state"]:
        assert name.startswith("visual")
    assert "no image named 301" in runs.lines(file="rejected.jsonl")[0]["reason"]
    assert any("1 group(s)" in line and "fewer than 2" in line for line in logged)
    step = runs.lines(file="damaged.jsonl")[0]["step"]
    rows = cli("samples", first.folder, "--step", step, "--json")
    assert [row["key"][0] for row in rows if row["replaces"]] == ["5"]
    for a, b in zip(rows[::2], rows[1::2], strict=True):
        assert a["key"][0] == b["key"][0]

    items = [int(item) for group in OUTFITS.values() if group["section"] == "val" for item in group["outfit"]]
    features, _ = embed(clipmill.load(first.folder), list(map(picture, items)), ["a"])
    groups = np.array(items) // 100
    matches = groups[NearestNeighbors(n_neighbors=5).fit(features).kneighbors()[1]] == groups[:, None]
    [scored] = cli("eval", first.folder, "--data", outfits, "--json", "--workers", 0)
    for k in (1, 5):
        expected = pytest.approx(matches[:, :k].any(1).mean())
        assert runs.series(key=f"eval/val_group_recall@{k}")[12] == scored["metrics"][f"group_recall@{k}"] == expected


def test_a_picture_that_is_added_is_found_despite_the_cache(runs, cli, outfits):
    def samples():
        return cli(*runs.words(train_data=outfits, dry_run=True, json=True))[0]["samples"]

    path = next(outfits.parent.rglob("301.JPG"))
    data = path.read_bytes()
    path.unlink()
    assert samples() == samples() == 20
    (path.parent / "new").mkdir()
    (path.parent / "new/301.png").write_bytes(data)
    assert samples() == 21
    assert "only train, val" in cli(*runs.words(train_data=outfits, section="trian"), fails=2)
    assert "only train, val" in cli(*runs.words(train_data=outfits, val_section="vaild"), fails=2)
    assert "--items-field" in cli(*runs.words(train_data=outfits, items_field="items"), fails=2)


def test_groups_in_a_mistyped_section_are_counted(runs, cli, outfits, logged):
    outfits.write_text(json.dumps(OUTFITS | {"outfit 3": OUTFITS["outfit 3"] | {"section": "trian"}}))
    assert cli(*runs.words(train_data=outfits, dry_run=True, json=True))[0]["samples"] == 18
    assert any("1 in 'trian'" in message for message in logged)


def test_a_trial_on_class_folders_has_several_classes_and_its_options_can_be_changed(runs, cli, tmp_path):
    for number in range(40):
        (folder := tmp_path / f"classes/{number % 4}").mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / f"{number}.png")
    folder = runs.train(train_data=tmp_path / "classes", max_train_samples=8, max_steps=1, export="none").folder
    assert len({row["group"] for row in cli("samples", folder, "--step", 1, "--json")}) == 4
    for flag, expected in (("--groups-per-batch=3", 6), ("--items-per-group=3", 12), ("--global-batch-size=4", 4)):
        words = ["--config", folder / "config.yaml", flag]
        assert cli("train", *words, "--print-config", "--json")[0]["global_batch_size"] == expected


def test_shards_and_tables_give_the_same_groups_and_a_pretrained_model_two_blocks(runs, cli, tmp_path):
    members = [{"png": encode(picture(n)), "json": json.dumps({"product": n % 5}).encode()} for n in range(20)]
    write_shards(tmp_path / "shards", ((f"{n}", each) for n, each in enumerate(members)), 7)
    for number, each in enumerate(members):
        (tmp_path / f"{number}.png").write_bytes(each["png"])
    (tmp_path / "table.csv").write_text("image;Product\n" + "".join(f"{n}.png;{n % 5}\n" for n in range(20)))
    for name in ("shards", "table.csv"):
        checkpoint = runs.train(name, train_data=tmp_path / name, group_key="product", max_steps=3).checkpoint
    runs.assert_same_bits("shards", "table.csv")
    assert "--group-key" in cli(*runs.words(train_data=tmp_path / "shards"), fails=2)
    [options] = cli(*runs.words(pretrained=checkpoint, print_config=True, json=True))
    assert options["unfreeze_blocks"] == 2
    assert runs.latest("shards")["run"]["config"]["unfreeze_blocks"] is None
