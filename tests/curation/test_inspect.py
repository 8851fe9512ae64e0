import os

import numpy as np
from PIL import Image

from tests.support.pools import make_pool, save_uids
from tests.support.samples import caption, encode, pair_shards, picture


def test_a_sound_set_is_measured_and_listed(cli, shards):
    [report] = cli("inspect", shards, "--json", "--strict")
    widths = sorted(picture(number).width for number in range(100))
    assert report["samples"] == 100
    assert report["shards"] == 4
    assert report["problems"] == []
    assert report["formats"] == {"jpg": 100}
    assert report["width"] == {"min": widths[0], "median": widths[49], "p90": widths[89], "max": widths[-1]}
    assert report["caption_words"]["max"] == 30
    expected = [
        {"key": f"{n:05}", "caption": caption(n), "width": picture(n).width, "height": picture(n).height}
        for n in range(100)
    ]
    assert cli("inspect", shards, "--list", "-j", 2) == expected
    some = cli("inspect", shards, "--list", "--max-samples", 40)
    assert len({row["key"] for row in some}) == 40
    assert some != expected[:40]


def test_every_kind_of_problem_is_found(cli, tmp_path):
    odd = {1: {"jpg": b"<html>", "txt": b"x"}, 2: {"gif": b"x", "txt": b"x"}, 3: {"jpg": b"x", "txt": b""}}
    folder = pair_shards(tmp_path, 40, shard_size=10, replace=odd)
    (folder / "00001.tar").unlink()
    (folder / "00003.tar").write_bytes((folder / "00003.tar").read_bytes()[:9000])
    [report] = cli("inspect", folder, "--json")
    kinds = ["gap", "stale size", "damaged shard", "unpaired", "empty text", "undecodable"]
    assert report["problem_counts"] == dict.fromkeys(kinds, 1)
    assert (report["samples"], report["decoded"]) == (21, 20)
    assert {problem["kind"]: problem["where"][:5] for problem in report["problems"]}["undecodable"] == "00001"
    assert "has 6 problem(s)" in cli("inspect", folder, "--strict", fails=2)


def test_the_manifest_shows_a_changed_byte_and_a_lost_shard(cli, runs, tmp_path):
    cli("reshard", "-i", make_pool(tmp_path / "pool", 30), "-o", tmp_path / "out", "--shard-size", 10)
    data = bytearray((tmp_path / "out" / "00000000.tar").read_bytes())
    data[-1025] ^= 1  # padding, which no decoder would notice
    (tmp_path / "out" / "00000000.tar").write_bytes(data)
    (tmp_path / "out" / "00000002.tar").unlink()
    assert cli("inspect", tmp_path / "out", "--json")[0]["problem_counts"] == {"damaged shard": 1, "checksum": 1}
    assert "00000002.tar is missing" in cli(*runs.words(train_data=tmp_path / "out"), fails=2)


def test_a_header_that_rotted_after_indexing_is_a_problem_like_any_other(cli, tmp_path):
    cli("reshard", "-i", make_pool(tmp_path / "pool", 5), "-o", tmp_path / "out")
    shard = tmp_path / "out" / "00000000.tar"
    status = shard.stat()
    shard.write_bytes(b"X" + shard.read_bytes()[1:])
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    [report] = cli("inspect", tmp_path / "out", "--json")
    assert (report["problem_counts"], report["decoded"]) == ({"unreadable": 1, "checksum": 1}, 4)


def test_a_subset_is_listed_with_its_repeats(cli, tmp_path):
    rows = cli("inspect", make_pool(tmp_path, 20), "--subset", save_uids(tmp_path / "s.npy", [3, 3, 17]), "--list")
    assert [int(row["key"]) for row in rows] == [3, 3, 17]


def test_the_contact_sheet_shows_what_the_model_sees(cli, tmp_path):
    (tmp_path / "a.png").write_bytes(encode(Image.new("RGBA", (50, 50), (0, 0, 255, 128))))
    (tmp_path / "a.txt").write_text("half blue")
    cli("inspect", tmp_path, "--contact-sheet", tmp_path / "sheets" / "s.png")
    sheet = np.array(Image.open(tmp_path / "sheets" / "s.png"))
    assert sheet[100, 100].tolist() == [127, 127, 255]
    assert sheet[232:250, :100].min() < 100
