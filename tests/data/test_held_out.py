"""`--val-fraction`, and validation data that is also trained on."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve
from clipmill.options.data import ReadOptions
from clipmill.run.plan import plan_alone
from clipmill.seeds import derive_seed
from clipmill.sources import spot_check
from clipmill.sources.held_out import choose_held_out
from clipmill.sources.tars import TarSource
from tests.support.catalogue import catalogue_rows, write_table, write_tars
from tests.support.pools import make_pool, save_uids

ROWS = catalogue_rows(products=24)
A_FIFTH = ReadOptions(val_fraction=0.2)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("catalogue") / "all.csv", ROWS)


def ids(numbers):
    return np.array([derive_seed(number) for number in numbers])


def plan_of(runs, **options):
    return plan_alone(resolve(merge_layers(("", runs.options | options))), 1)


def sides(plan):
    """The numbers of the pictures for training and for validation."""
    sources = plan.data.source, plan.evaluations[-1].task.validation_samples
    return [{int(record.key.partition("-")[0]) for record in s.read(range(len(s)))} for s in sources]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(100, 140)), max_size=60), st.randoms())
def test_no_picture_and_no_group_is_on_both_sides_in_any_order(drawn, draws):
    rows = drawn + [(200 + n, 300 + n) for n in range(4)]
    order = draws.sample(range(len(rows)), len(rows))
    pictures, groups = map(ids, zip(*rows, strict=True))
    held = choose_held_out(pictures, groups, A_FIFTH)
    for column in (pictures, groups):
        assert set(column[held]).isdisjoint(column[~held])
        assert min(len(set(column[held])), len(set(column[~held]))) >= 2
    assert choose_held_out(pictures[order], groups[order], A_FIFTH).tolist() == held[order].tolist()


def test_the_share_is_right_and_stays_as_the_data_grows():
    pictures, groups = ids(range(20000)), ids(n // 4 for n in range(20000))
    held = choose_held_out(pictures, groups, A_FIFTH)
    assert held.mean() == pytest.approx(0.2, abs=0.02)
    assert choose_held_out(pictures[:1000], groups[:1000], A_FIFTH).tolist() == held[:1000].tolist()
    assert held[choose_held_out(pictures, groups, ReadOptions(val_fraction=0.1))].all()


@pytest.mark.parametrize("recipe", ["contrastive", "caption", "supcon"])
def test_tables_and_shards_hold_out_the_same_whole_groups(runs, table, tmp_path, recipe):
    options = {"recipe": recipe, "val_fraction": 0.3, "split_key": "brand"}
    options |= {"group_key": "Product ID"} if recipe == "supcon" else {}
    training, validation = sides(plan_of(runs, train_data=table, **options))
    assert training | validation == set(range(72))
    assert {n // 6 for n in training}.isdisjoint(n // 6 for n in validation)
    assert {n // 6 for n in validation} == {5, 6}, "stored runs depend on this choice"
    assert sides(plan_of(runs, train_data=write_tars(tmp_path, ROWS), seed=5, **options)) == [training, validation]


@pytest.mark.parametrize("recipe", ["contrastive", "supcon"])
def test_a_run_resumes_exactly_and_lists_only_what_it_trains_on(runs, table, cli, recipe, logged):
    options = {"recipe": recipe, "train_data": table, "val_fraction": 0.3, "group_key": "Product ID", "max_steps": 5}
    options |= {"export": "none"}
    training, validation = sides(plan_of(runs, **options))
    assert {n // 3 for n in training}.isdisjoint(n // 3 for n in validation)
    runs.train("whole", **options)
    runs.train(**options, stop_after_step=2)
    assert "--val-fraction was 0.3" in cli(*runs.words(**options | {"val_fraction": 0.5}), fails=2)
    folder = runs.train(**options).folder
    runs.assert_same_bits("run", "whole")
    assert any(name.startswith("eval/val_") for name in runs.lines()[-1])
    listed = {int(line["key"]) for step in range(1, 6) for line in cli("samples", folder, "--step", step, "--json")}
    assert listed <= training
    assert len(listed) > len(training) / 2
    assert not [message for message in logged if "also in the training data" in message]


def test_class_folders_split_by_picture_or_by_class_and_a_captioner_is_scored_on_its_share(runs, classes):
    options = {"train_data": classes, "caption_template": "a {c}", "val_fraction": 0.3}
    training, validation = sides(plan_of(runs, split_key="label", **options))
    assert {n % 6 for n in training}.isdisjoint(n % 6 for n in validation)
    runs.train(recipe="caption", max_steps=1, export="none", **options)
    assert list(runs.series(key="eval/val_loss")) == [0, 1]


def test_ranks_share_the_pass_and_it_is_cached(runs, tmp_path, monkeypatch):
    options = {"train_data": write_tars(tmp_path / "tars", ROWS), "val_fraction": 0.3, "max_steps": 1}
    runs.finish(ranks=2, **options)
    alone = plan_of(runs, index_cache=tmp_path / "cache", **options)
    assert runs.latest()["run"]["data"]["fingerprint"] == alone.data.source.fingerprint
    monkeypatch.setattr(TarSource, "read", None)
    assert plan_of(runs, name="run", **options).data.source.fingerprint == alone.data.source.fingerprint


def test_a_picture_in_several_rows_or_sources_stays_on_one_side_and_an_edited_column_counts(runs, tmp_path):
    first, second = write_table(tmp_path / "a.csv", ROWS * 2), write_table(tmp_path / "b.csv", ROWS[:40])
    plan = plan_of(runs, train_data=f"{first}::{second}", val_fraction=0.3, train_data_upsampling_factors="1::2")
    training, validation = sides(plan)
    assert training.isdisjoint(validation)
    assert plan.data.sizes == [2 * len(training), len(training & set(range(40)))]
    plan_of(runs, train_data=second, val_fraction=0.3, split_key="brand")
    write_table(second, [row | {"brand": n % 8} for n, row in enumerate(ROWS[:40])])
    training, validation = sides(plan_of(runs, train_data=second, val_fraction=0.3, split_key="brand"))
    assert {n % 8 for n in training}.isdisjoint(n % 8 for n in validation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_key": "brand", "val_fraction": None}, "without --val-fraction"),
        ({"val_data": "other.csv"}, "not both"),
        ({"split_key": "brnad"}, "brand"),
        ({"split_key": "brand", "max_train_samples": 12}, "at least 4 groups"),
        ({"recipe": "clipself"}, "does not apply to --recipe clipself"),
        ({"val_fraction": 1}, "--val-fraction"),
    ],
)
def test_what_cannot_be_split_is_refused(runs, table, cli, options, message):
    assert message in cli(*runs.words(**{"train_data": table, "val_fraction": 0.2} | options, dry_run=True), fails=2)


def test_validation_samples_in_the_training_data_are_found_without_reading_it_all(
    runs, table, tmp_path, logged, monkeypatch
):
    def warnings(training, validation):
        logged.clear()
        plan_of(runs, train_data=training, val_data=validation)
        return "".join(message for message in logged if "also in the training data" in message)

    assert "at least 72 " in warnings(table, table)
    most, few = write_table(tmp_path / "most.csv", ROWS[:62]), write_table(table.with_name("few.csv"), ROWS[60:])
    tars = write_tars(tmp_path / "tars", ROWS[:62])
    assert "at least 2 " in warnings(tars, few)
    assert warnings(write_table(tmp_path / "apart.csv", ROWS[:60]), few) == ""
    monkeypatch.setattr(spot_check, "ON_DISK", spot_check.Budget(12, 1 << 20))
    assert "at least 2 " in warnings(most, few)
    assert "at least 2 " in warnings(tars, max(tars.glob("*.tar")))
    assert warnings(tars, shutil.copytree(tars, tmp_path / "copy"))


def test_only_a_subsets_samples_are_split_and_each_keeps_its_side(runs, tmp_path):
    options, kept = {"train_data": make_pool(tmp_path / "pool", 60), "val_fraction": 0.3}, set(range(0, 60, 2))
    subset = save_uids(tmp_path / "subset.npy", sorted(kept))
    whole = sides(plan_of(runs, **options))
    assert sides(plan_of(runs, subset=subset, **options)) == [side & kept for side in whole]


def test_an_imported_data_set_is_split_by_its_pictures(runs, table, tmp_path):
    (tmp_path / "twice.py").write_text(
        "def pairs(root):\n    return [(f'{root}/{n // 2}.png', f'photo {n}') for n in range(48)]\n"
    )
    options = {"train_data": f"python:{tmp_path}/twice.py:pairs", "train_data_args": {"root": str(table.parent)}}
    training, validation = sides(plan_of(runs, val_fraction=0.3, **options))
    assert training | validation == set(range(48))
    assert {n // 2 for n in training}.isdisjoint(n // 2 for n in validation)
