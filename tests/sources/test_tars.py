import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipmill.errors import ClipmillError, InputError
from clipmill.shards import index, pool
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.manifest import ManifestCache
from clipmill.shards.members import NeededMembers
from clipmill.shards.patterns import find_shards
from clipmill.sources import tars
from clipmill.sources.records import Alone
from tests.support.samples import pair, pair_shards, write_tar


def source_of(pattern, image=("jpg",), text=("txt",), **settings):
    catalog = ShardCatalog.from_manifests(find_shards(str(pattern)), ManifestCache())
    return tars.open_tars(catalog, NeededMembers(image, text), Alone(), **settings)


def keys_of(source):
    return [int(record.key) for record in source.read(range(len(source)))]


@given(numbers=st.lists(st.integers(0, 99), max_size=40))
def test_records_come_back_by_number(shards, numbers):
    records = source_of(shards).read(numbers)
    assert [(r.key, {"jpg": r.image, **r.members}) for r in records] == [pair(number) for number in numbers]


def test_neighbours_cost_one_read(shards, monkeypatch):
    source, spans, read = source_of(shards), [], pool.read_ranges
    monkeypatch.setattr(pool, "read_ranges", lambda path, ranges, like: spans.extend(ranges) or read(path, ranges))
    source.read([*range(40, 50), 3, *range(4, 9)])
    assert len(spans) == 2


def test_a_large_member_is_read_only_when_it_is_asked_for(tmp_path, monkeypatch):
    video, image = bytes(range(256)) * 20_000, b"large picture" * 100_000
    members = {"cls": b"7", "mp4": video, "jpg": image, "txt": b"a dog"}
    write_tar(tmp_path / "0.tar", [(f"{n}.{name}", data) for n in range(3) for name, data in members.items()])
    source, spans, read = source_of(tmp_path), [], pool.read_ranges
    monkeypatch.setattr(pool, "read_ranges", lambda path, ranges, like: spans.extend(ranges) or read(path, ranges))
    records = source.read([2, 0, 1])
    assert [(r.key, r.image, r.members["txt"], r.members["cls"]) for r in records] == [
        (key, image, b"a dog", b"7") for key in "201"
    ]
    assert "mp4" in records[0].members
    assert sum(end - start for start, end in spans) < 3 * len(image) * 1.2
    assert dict(records[0].members) == {"cls": b"7", "mp4": video, "txt": b"a dog"}


def test_missing_and_truncated_shards_are_named_with_what_is_lost(tmp_path, logged):
    pair_shards(tmp_path, 30, shard_size=10)
    (tmp_path / "00001.tar").unlink()
    (tmp_path / "00002.tar").write_bytes((tmp_path / "00002.tar").read_bytes()[:9000])
    pattern = tmp_path / "{00000..00002}.tar"
    with pytest.raises(InputError, match="--allow-damaged-shards") as refusal:
        source_of(pattern)
    assert "00001.tar is missing: 10 of its 10 samples are lost" in str(refusal.value)
    assert "00002.tar is truncated at byte 9,000: 7 of its 10 samples are lost" in str(refusal.value)
    assert keys_of(source_of(pattern, allow_damaged_shards=True)) == [*range(10), 20, 21, 22]
    assert "2 of 3 shards are missing or damaged" in logged[-1]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b"<html>" * 200, "is not a tar file"),
        (gzip.compress(bytes(range(256)) * 9, 0), "is compressed"),
    ],
    ids=["zero bytes", "HTML", "gzip"],
)
def test_a_shard_that_is_no_tar(tmp_path, content, expected):
    pair_shards(tmp_path, 6, shard_size=3)
    (tmp_path / "sizes.json").unlink()
    (tmp_path / "00001.tar").write_bytes(content)
    (tmp_path / "00001_stats.json").write_text('{"successes": 3}')
    with pytest.raises(InputError, match=f"00001.tar {expected}.*3 of its 3 samples are lost"):
        source_of(tmp_path)


def test_a_stale_size_table_is_reported_and_the_index_wins(tmp_path, logged):
    pair_shards(tmp_path, 6, shard_size=3)
    (tmp_path / "sizes.json").write_text(json.dumps({"00000.tar": 3, "00001.tar": 50, "00002.tar": 9}))
    assert len(source_of(tmp_path)) == 6
    assert "00001.tar has 3 samples, not 50" in logged[0]
    assert "00002.tar is listed with 9 samples" in logged[0]


def test_unexpected_extensions_are_refused_before_the_rest_is_indexed(tmp_path):
    for number in range(5):
        write_tar(tmp_path / f"{number}.tar", [("a.image", b"1"), ("a.caption", b"2")])
    with pytest.raises(InputError, match=r"(?s)\.jpg beside \.txt.*with \.caption \.image.*--image-key, --text-key"):
        source_of(tmp_path)
    assert len(list(tmp_path.rglob("*.idx"))) == 2
    assert len(source_of(tmp_path, ("image",), ("caption",))) == 5


def test_incomplete_samples_are_counted_and_left_out(tmp_path, logged):
    pair_shards(tmp_path, 10, replace={2: {"jpg": b"x"}, 5: {"jpg": b"x", "txt": b" \n"}})
    with pytest.raises(InputError, match=r"(?s)1 of 10 samples lack.*such as 00002.*--max-damaged-fraction"):
        source_of(tmp_path, max_damaged_fraction=0.05)
    assert keys_of(source_of(tmp_path, max_damaged_fraction=0.1)) == [0, 1, 3, 4, 6, 7, 8, 9]
    assert "1 of 10 samples lack" in logged[0]
    assert "1 of 10 samples have an empty .txt" in logged[1]


def test_a_sample_with_a_huge_member_is_named_and_never_read(tmp_path, logged, monkeypatch):
    monkeypatch.setattr(index, "MAX_MEMBER_BYTES", 5000)
    pair_shards(tmp_path, 4, replace={1: {"jpg": bytes(5001), "txt": b"x"}})
    assert keys_of(source_of(tmp_path)) == [0, 2, 3]
    assert logged[0].startswith("00001 in")
    assert "has a member over" in logged[0]


@pytest.mark.parametrize("already_read", [False, True])
def test_a_shard_that_changes_or_vanishes_during_a_run_is_an_error(tmp_path, already_read):
    source = source_of(pair_shards(tmp_path, 10))
    if already_read:
        source.read([0])
    pair_shards(tmp_path, 10, first=500)
    with pytest.raises(ClipmillError, match="has changed since it was indexed"):
        source.read([1])
    (tmp_path / "00000.tar").unlink()
    with pytest.raises(ClipmillError, match=r"Cannot read .*00000\.tar"):
        source.read([1])
