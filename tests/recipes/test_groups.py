"""`--group-key` in contrastive training, and the estimate of false negatives."""

import json
import math

import pytest
import torch

from clipmill.cli import main
from clipmill.options.data import DataOptions
from clipmill.sources import spot_check
from clipmill.sources.captions import Captions
from clipmill.sources.false_negatives import FalseNegatives
from clipmill.sources.records import Record
from tests.losses.test_losses import dense_with_groups
from tests.support.catalogue import catalogue_rows, write_table, write_tars
from tests.support.gradients import Reference, assert_same_gradients, engine_gradients
from tests.support.processes import on_ranks
from tests.support.samples import tiny_coca

ROWS = catalogue_rows()


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("catalogue") / "all.csv", ROWS)


@pytest.mark.parametrize("ranks", [None, 2])
def test_gradients_equal_the_dense_formula_on_any_ranks_and_micro_batches(runs, table, ranks):
    cases, expected = [], []
    for siglip in (False, True):
        options = runs.options | {"train_data": table, "global_batch_size": 13, "siglip": siglip}
        reference = Reference(options)
        brands = [ref.record // 6 for ref in reference._loader.sampler.refs(0, range(13))]
        loss = dense_with_groups(torch.tensor(brands), *reference.outputs(0))
        loss.backward()
        for accum_freq in (1, 3):
            cases.append(options | {"group_key": "brand", "accum_freq": accum_freq})
            expected.append((loss.item(), {name: p.grad for name, p in reference.model.named_parameters()}))
    for results in on_ranks(ranks, engine_gradients, cases):
        for result, dense in zip(results, expected, strict=True):
            assert_same_gradients(result, dense, tolerance=1e-4)


def test_a_group_may_be_any_column_or_field_however_it_is_spelled(runs, table, tmp_path):
    tars = write_tars(tmp_path / "tars", ROWS)
    cases = [(table, None), (table, "product_id"), (table, "title"), (tars, "Product ID"), (tars, "caption")]
    options = [runs.options | {"train_data": data, "group_key": key} for data, key in cases]
    # Equal captions get equal logits, which leaves CLIP's loss as it is, but not the sigmoid loss.
    plain, *grouped = (loss for loss, _, _ in engine_gradients([each | {"siglip": True} for each in options]))
    assert grouped == [grouped[0]] * 4
    assert grouped[0] != pytest.approx(plain, rel=0.01)


def test_coca_and_distillation_take_groups(runs, table, tmp_path):
    teacher = {
        "distill_model": runs.options["model"],
        "distill_pretrained": runs.train("teacher", max_steps=1).checkpoint,
    }
    for extra in ({"model": tiny_coca(tmp_path)}, teacher):
        options = runs.options | extra | {"train_data": table, "accum_freq": 2}
        plain, alone, grouped = engine_gradients([options | {"group_key": key} for key in (None, "image", "brand")])
        assert alone[0] == pytest.approx(plain[0], rel=1e-6)
        assert grouped[0] != pytest.approx(plain[0], rel=1e-4)


def test_a_missing_key_is_refused_with_the_columns(runs, table, cli):
    assert "brand" in cli(*runs.words(train_data=table, group_key="brnad", dry_run=True), fails=2)
    assert "--group-key" in cli(*runs.words(recipe="caption", group_key="brand", dry_run=True), fails=2)


def test_the_summary_and_inspect_count_false_negatives_and_name_the_flag(runs, table, capsys):
    def output(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    assert "--group-key caption" in output(*runs.words(train_data=table, dry_run=True, siglip=True))
    under_softmax = output(*runs.words(train_data=table, dry_run=True))
    assert "--group-key helps if a column names wider groups" in under_softmax
    assert "--group-key caption" not in under_softmax
    assert "none among 36" in output(*runs.words(train_data=table, dry_run=True, group_key="Product ID"))
    assert "--group-key caption" in output("inspect", table, "-j", 0)
    found = json.loads(output("inspect", table, "-j", 0, "--json", "--global-batch-size", 4))["false_negatives"]
    assert found["per_batch"] == pytest.approx(math.comb(4, 2) * 2 / 35)
    all_different = (33 / 35) * (30 / 34) * (27 / 33)
    assert found["share_of_batches"] == pytest.approx(1 - all_different, abs=0.03)


class Huge:
    """A billion records of a thousand pictures."""

    def __init__(self, origin, size):
        self.origin, self.size, self.count = origin, size, 0

    def __len__(self):
        return 10**9

    def read(self, numbers):
        self.count += len(numbers)
        images = ((b"%d" % (n % 1000)).ljust(self.size) for n in numbers)
        return [Record("", self.origin, image, {"txt": b"%d" % n}) for n, image in zip(numbers, images, strict=True)]


@pytest.mark.parametrize(
    ("origin", "size", "most"), [("/a.tar", 9, 2048), ("s3://b/a.tar", 9, 256), ("s3://b/a.tar", 1 << 20, 32)]
)
def test_huge_data_is_judged_by_a_bounded_sample(origin, size, most):
    source = Huge(origin, size)
    found = FalseNegatives.among(spot_check.spot_check(source), Captions.from_options(DataOptions()))
    assert source.count == most
    if most > 32:
        assert found.in_a_batch(2) == pytest.approx(1 / 1000, rel=0.4)
        assert "--group-key image" in found.describe(64)
