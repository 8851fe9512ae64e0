import json

from tests.support.pools import make_pool, pool_members, samples_in, save_uids, uid
from tests.support.samples import labelled_folders, picture


def test_reshard_takes_several_pools(cli, tmp_path):
    first = make_pool(tmp_path / "first", 10)
    second = make_pool(tmp_path / "second", 10, members=lambda number: pool_members(number + 5))
    subset = save_uids(tmp_path / "subset.npy", [1, 7, 12])
    cli("reshard", "-i", f"{first}::{second}", "-o", tmp_path / "out", "-s", subset, "-j", 1)
    assert samples_in(tmp_path / "out") == {f"{uid(number)}-0": pool_members(number) for number in (1, 7, 12)}
    assert cli("reshard", "-i", f"{first}::{second}", "-o", tmp_path / "all", "-j", 1, "--json")[0]["samples"] == 20
    assert "inside the input" in cli("reshard", "-i", f"{first}::{second}", "-o", second / "out", fails=2)


def test_pack_takes_several_sources_and_numbers_their_classes_together(cli, tmp_path):
    first = labelled_folders(tmp_path / "first", 2)
    for name in ("bear", "ant"):
        (tmp_path / "second" / name).mkdir(parents=True)
        picture(9).save(tmp_path / "second" / name / "0.png")
    cli("pack", f"{first}::{tmp_path}/second", "-o", tmp_path / "out", "--template", "{c}", "-j", 1)
    names = (tmp_path / "out/classnames.txt").read_text().split()
    found = [(names[int(each["cls"])], each["txt"].decode()) for each in samples_in(tmp_path / "out").values()]
    assert sorted(found) == [(name, name) for name in ("ant", "apple", "bear", "bear")]
    assert "the input itself" in cli("pack", f"{first}::{tmp_path}/second", "-o", tmp_path / "second", fails=2)


def test_each_zero_shot_set_has_its_own_metrics(runs, classes, tmp_path):
    few, namesake = labelled_folders(tmp_path / "few", 4), labelled_folders(tmp_path / "other/few", 3)
    options = {"template": "a {c}", "max_steps": 1, "lr": 0}
    runs.train(zeroshot_data=[classes, few, namesake], best_metric="zeroshot_few_top1", **options)
    runs.train("one", zeroshot_data=few, **options)
    assert runs.series(key="eval/zeroshot_few_top1") == runs.series("one", "eval/zeroshot_top1") != {}
    assert "eval/zeroshot_few_2_top1" in json.dumps(runs.lines())
