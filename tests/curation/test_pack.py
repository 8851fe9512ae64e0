import json
import shutil
import signal
import subprocess
from functools import partial
from unittest.mock import ANY

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import sabotage
from tests.support.pools import all_bytes, read_back, rejected, samples_in
from tests.support.processes import Job
from tests.support.runs import command
from tests.support.samples import CLASSES, caption, encode, labelled_folders, picture, write_tar

PNG = encode(picture(0))


@pytest.fixture
def folder(tmp_path):
    """30 sound pairs and 4 broken ones."""
    (tmp_path / "in").mkdir()
    for number in range(34):
        (tmp_path / "in" / f"{number}.png").write_bytes(b"<html>" if number % 9 == 4 else encode(picture(number)))
        (tmp_path / "in" / f"{number}.txt").write_text(caption(number))
    return tmp_path / "in"


def captions_of(folder):
    return {json.loads(s["json"])["source_path"]: s["txt"].decode() for s in samples_in(folder).values()}


def test_shards_are_full_shuffled_and_the_same_for_any_workers(cli, folder, tmp_path):
    for name, workers in (("one", 1), ("three", 3)):
        [counts] = cli("pack", folder, "-o", tmp_path / name, "--shard-size", 8, "-j", workers, "--json")
    assert counts == {"samples": 30, "shards": 4, "rejected": 4}
    assert all_bytes(tmp_path / "one") == all_bytes(tmp_path / "three")
    samples = samples_in(tmp_path / "one")
    assert [len(shard) for shard in read_back(tmp_path / "one")] == [8, 8, 8, 6]
    assert list(samples) != sorted(samples)
    for k, s in samples.items():
        assert (s["png"], s["txt"].decode()) == (encode(picture(int(k))), caption(int(k))), k
    assert {problem["where"] for problem in rejected(tmp_path / "one")} == {
        f"{folder}/{n}.png" for n in (4, 13, 22, 31)
    }


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rename=st.integers(1, 15))
@pytest.mark.slow
def test_killed_and_run_again_it_gives_a_clean_runs_bytes(cli, folder, tmp_path, rename):
    words = ["pack", folder, "--shard-size", 8, "-j", 1, "-o"]
    cli(*words, tmp_path / "clean")
    shutil.rmtree(folder / "killed", ignore_errors=True)
    job = Job(command, [*words, folder / "killed"], partial(sabotage.die_at_rename, rename))
    assert job.wait() == [-signal.SIGKILL], job.stderr
    cli(*words, folder / "killed")
    assert all_bytes(folder / "killed") == all_bytes(tmp_path / "clean")


def test_every_file_is_packed_or_listed(cli, tmp_path):
    files = {
        "a/cat.v2.JPG": PNG,
        "a/cat.v2.txt": "\ufeffone\r\n".encode(),
        "b/cat.v2.png": PNG,
        "b/cat.v2.png.TXT": b"two",
        "b/cat.v2.json": b'{"licence": "CC0"}',
        "b/\u732b.bmp": encode(picture(1), "BMP"),
        "b/\u732b.txt": "trois caf\u00e9s".encode("cp1252"),
        "b/alone.png": PNG,
        "b/long.png": PNG,
        "b/long.txt": b"x" * 100_001,
        "b/orphan.txt": b"no picture",
        "b/._cat.v2.png": b"macOS",
    }
    for name, data in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    (tmp_path / "in" / "link.png").symlink_to("nowhere")
    cli("pack", tmp_path / "in", "-o", tmp_path / "out", "--no-shuffle")
    samples = samples_in(tmp_path / "out")
    assert {key: (next(iter(s)), s["txt"].decode()) for key, s in samples.items()} == {
        "cat_v2": ("png", "one"),
        "cat_v2-2": ("png", "two"),
        "\u732b": ("png", "trois caf\u00e9s"),
    }
    assert json.loads(samples["cat_v2-2"]["json"]) == {"uid": ANY, "source_path": "b/cat.v2.png", "licence": "CC0"}
    reasons = {problem["where"].rpartition("/")[2]: problem["reason"] for problem in rejected(tmp_path / "out")}
    assert reasons.keys() == {"alone.png", "long.png", "orphan.txt", "link.png"}
    assert "no caption" in reasons["alone.png"]
    assert "100,000 characters" in reasons["long.png"]


@pytest.mark.parametrize("compressed", [False, True])
def test_a_tar_made_by_hand(cli, tmp_path, compressed):
    names = ["./set/images/a.b.png", "../../outside.png", "/etc/abs.png"]
    texts = ["./set/captions/a.b.txt", "../../outside.txt", "/etc/abs.png.txt"]
    path = write_tar(tmp_path / "in" / "hand.tar", [*((n, PNG) for n in names), *((t, t.encode()) for t in texts)])
    if compressed:
        subprocess.run(["gzip", path], check=True)
    cli("pack", tmp_path / "in", "-o", tmp_path / "deep" / "out")
    assert {key: s["txt"].decode() for key, s in samples_in(tmp_path / "deep" / "out").items()} == dict(
        zip(["a_b", "outside", "abs"], texts, strict=True)
    )
    assert not list(tmp_path.rglob("outside*"))


def test_links_in_a_tar_and_tars_of_class_folders(cli, tmp_path):
    for number in (1, 2):
        (tmp_path / "cat").mkdir(exist_ok=True)
        (tmp_path / "dog").mkdir(exist_ok=True)
        (tmp_path / "cat" / f"{number}.png").write_bytes(PNG)
        (tmp_path / "dog" / f"hard{number}.png").hardlink_to(tmp_path / "cat" / f"{number}.png")
        (tmp_path / "dog" / f"soft{number}.png").symlink_to(f"../cat/{number}.png")
        names = [f"cat/{number}.png", f"dog/hard{number}.png", f"dog/soft{number}.png"]
        subprocess.run(["tar", "cf", f"part{number}.tar", *names], cwd=tmp_path, check=True)
    cli("pack", tmp_path / "part*.tar", "-o", tmp_path / "out", "--template", "{c}")
    assert sorted(captions_of(tmp_path / "out").values()) == ["cat"] * 2 + ["dog"] * 4


def test_layouts_that_could_be_misread(cli, folder, tmp_path):
    write_tar(folder / "old" / "backup.tar", [("a.png", PNG), ("a.txt", b"archived")])
    (folder / "old" / "alone.png").write_bytes(PNG)
    (folder / "alone.txt").write_text("of another picture")
    assert cli("pack", folder, "-o", tmp_path / "out", "--json") == [{"samples": 30, "shards": 1, "rejected": 7}]
    (folder / "0.png").write_bytes((folder / "0.png").read_bytes())
    assert "--overwrite" in cli("pack", folder, "-o", tmp_path / "out", fails=2)
    for split in ("train", "val"):
        labelled_folders(tmp_path / "splits" / split, 2)
    assert "are splits, not classes" in cli("inspect", tmp_path / "splits", "--template", "{c}", fails=2)


def test_several_tars_and_a_truncated_one(cli, shards, tmp_path):
    assert cli("pack", shards, "-o", tmp_path / "out", "--json") == [{"samples": 100, "shards": 1, "rejected": 0}]
    (tmp_path / "cut.tar").write_bytes((shards / "00000.tar").read_bytes()[:5120])
    assert "is truncated" in cli("pack", tmp_path / "cut.tar", "-o", tmp_path / "other", fails=2)
    assert "holds the input" in cli("pack", shards, "-o", shards, "--overwrite", fails=2)


def test_class_folders_train_and_evaluate_packed_or_not(cli, runs, classes, tmp_path):
    assert "--caption-template" in cli("pack", classes, "-o", tmp_path / "out", fails=2)
    cli("pack", classes, "-o", tmp_path / "out", "--template", "a {c} here", "--no-shuffle", "--resize", 99)
    assert captions_of(tmp_path / "out")["cable_car/2.png"] == "a cable car here"
    assert (tmp_path / "out" / "classnames.txt").read_text().splitlines() == [c.replace("_", " ") for c in CLASSES]
    runs.train("packed", train_data=tmp_path / "out")
    folder = runs.train("direct", train_data=classes, caption_template="a {c} here", workers=2).folder
    runs.assert_same_bits("packed", "direct")

    rows = "".join(f"{path};{path.parent.name.replace('_', ' ')}\n" for path in classes.glob("*/*"))
    (tmp_path / "labels.csv").write_text(f"Image;Label\n{rows}")
    data = [word for path in (classes, tmp_path / "out", tmp_path / "labels.csv") for word in ("--data", path)]
    first, *others = (result["metrics"] for result in cli("eval", folder, *data, "--json", "--workers", 0))
    assert others == [first, first]


@pytest.mark.slow
def test_a_table_trains_directly_beside_shards_and_its_rejected_rows_are_filed(runs, cli, folder, shards, tmp_path):
    rows = "".join(f"in/{number}.png\t{caption(number)}\n" for number in [*range(4), 99])
    (tmp_path / "t.tsv").write_text(f"filepath\ttitle\n{rows}")
    options = {"train_data": f"{tmp_path / 't.tsv'}::{shards}", "dataset_type": "csv", "csv_separator": "\\t"}
    assert "1 of 5 samples" in cli(*runs.words(**options), fails=2)
    job = runs.finish(ranks=2, max_damaged_fraction=0.2, **options)
    assert "104 samples" in job.stderr
    assert [problem["where"] for problem in rejected(runs.output_dir / "run")] == [f"{tmp_path / 't.tsv'}, line 6"]
