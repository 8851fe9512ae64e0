import bz2
import gzip
import shlex
from collections import Counter
from types import SimpleNamespace

import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from clipmill import parallel
from clipmill.errors import ClipmillError, InputError
from clipmill.shards.members import NeededMembers
from clipmill.sources.stream import Stream, samples_of
from tests.support.samples import pair_shards, tar_bytes, write_tar

MEMBERS = [(f"{n}.{extension}", b"%d" % n * 300) for n in range(4) for extension in ("jpg", "txt")]


@pytest.fixture
def compressed(tmp_path, shards):
    for shard in shards.glob("*.tar"):
        (tmp_path / f"{shard.name}.gz").write_bytes(gzip.compress(shard.read_bytes()))
    return tmp_path / "{00000..00003}.tar.gz"


def test_a_stream_has_webdatasets_samples(shards):
    shard = str(shards / "00001.tar")
    theirs = [
        (s["__key__"], {"jpg": s["jpg"], "txt": s["txt"]}) for s in webdataset.WebDataset(shard, shardshuffle=False)
    ]
    assert list(samples_of(shard)) == list(samples_of(f"pipe:gzip -c {shlex.quote(shard)}")) == theirs


@given(st.integers(1, 8 * 1024 + 511), st.booleans())
def test_a_cut_at_any_byte_is_an_error_and_gives_no_half_sample(tmp_path_factory, length, is_hole):
    path, whole = tmp_path_factory.getbasetemp() / "cut.tar", tar_bytes(MEMBERS)
    start = min(length // 1024, 7) * 1024
    path.write_bytes(whole[:start] + bytes(512) + whole[start + 512 :] if is_hole else whole[:length])
    found = []
    with pytest.raises(ClipmillError, match="is damaged"):
        found.extend(samples_of(str(path)))
    for key, members in found:
        assert members == dict.fromkeys(["jpg", "txt"], key.encode() * 300), key


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (2, 1), (3, 1), (2, 2), (4, 2)])
def test_the_loaders_of_a_job_share_a_pass_between_them(tmp_path, monkeypatch, ranks, workers):
    shards = sorted(map(str, pair_shards(tmp_path, 24, shard_size=6).glob("*.tar")))
    seen = Counter()
    for reader in range(readers := ranks * workers):
        monkeypatch.setattr(parallel, "loader_place", lambda worker=reader % workers: (worker, workers))
        team = SimpleNamespace(rank=reader // workers, size=ranks)
        own = 6 * len(range(reader, 4, readers)) if readers <= 4 else 3
        seen.update(r.key for r in Stream(shards, 24, NeededMembers(("jpg",), ("txt",)), team, False).read(range(own)))
    assert sorted(seen.items()) == [(f"{n:05}", 1) for n in range(24)]


def test_the_legacy_order_resumes_and_says_that_it_is_not_exact(runs, compressed, shards):
    options = {"train_data": f"{compressed}::{shards}", "max_steps": None, "epochs": 0.5, "workers": 1}
    job = runs.finish(ranks=2, stop_after_step=3, data_order="legacy", **options)
    assert "does not continue it exactly" in job.stderr
    assert "200 samples in 8 shard(s)" in job.stderr
    assert runs.train(**options).finished
    assert list(runs.series()) == list(range(1, 9))


def test_faults_of_a_stream_are_loud(runs, compressed, tmp_path, logged):
    with pytest.raises(ClipmillError, match="failed with exit code 3"):
        runs.train(train_data="pipe:exit 3", allow_damaged_shards=True)
    with pytest.raises(InputError, match=r"00004\.tar\.gz"):
        runs.train(train_data=str(compressed).replace("3}", "4}"))
    with pytest.raises(InputError, match=r"Found:\s+1 with .img .txt"):
        runs.train(train_data=write_tar(tmp_path / "a.tar", [("a.img", b"x"), ("a.txt", b"x")]), stream=True)
    (tmp_path / "00002.tar.gz").write_bytes((tmp_path / "00002.tar.gz").read_bytes()[:9000])
    with pytest.raises(ClipmillError, match=r"00002\.tar\.gz is damaged"):
        runs.train(train_data=compressed, train_num_samples=100)
    assert runs.train("rest", train_data=compressed, allow_damaged_shards=True).finished
    assert any("the rest of it is lost" in line for line in logged)


def test_empty_and_lightly_compressed_shards_are_sound_and_a_read_error_is_no_damage(tmp_path):
    (tmp_path / "empty.tar").touch()
    (tmp_path / "light.tar.bz2").write_bytes(bz2.compress(tar_bytes(MEMBERS), 1))
    assert [len(list(samples_of(str(tmp_path / name)))) for name in ("empty.tar", "light.tar.bz2")] == [0, 4]
    stream = Stream([str(tmp_path)], 1, NeededMembers(("jpg",), ("txt",)), SimpleNamespace(rank=0, size=1), True)
    with pytest.raises(ClipmillError, match="Cannot read"):
        stream.read([0])


def test_other_data_under_the_same_names_is_not_resumed_and_a_stray_archive_is_named(runs, tmp_path):
    runs.train(train_data=pair_shards(tmp_path / "a", 20), stream=True, stop_after_step=1)
    with pytest.raises(InputError, match="other content"):
        runs.train(train_data=pair_shards(tmp_path / "b", 20, first=20), stream=True)
    (tmp_path / "a/old.tar.gz").write_bytes(gzip.compress(tar_bytes(MEMBERS)))
    with pytest.raises(InputError, match=r"old\.tar\.gz lies among plain tars"):
        runs.train("other", train_data=tmp_path / "a")
