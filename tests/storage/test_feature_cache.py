"""The files of the feature cache, against a dict."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from clipmill.storage import feature_cache
from clipmill.storage.feature_cache import FeatureCache
from clipmill.storage.node_cache import NoRoomError
from tests.support.processes import Job

STORED = Path(__file__).parents[1] / "stored" / "version-1" / "features"


def entries(numbers, size=96):
    keys = [xxhash.xxh3_128_digest(b"%d" % number) for number in numbers]
    return {key: memoryview(key[::-1] * (size // 16)) for key in keys}


def table_in(folder, name="a", max_bytes=10**6, most_keys=200):
    return FeatureCache(str(folder), max_bytes / 1e9).table(name, 96, most_keys, max_bytes)


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@given(st.lists(st.lists(st.integers(0, 150), max_size=40), max_size=5))
def test_a_table_holds_each_entry_once(writes):
    with tempfile.TemporaryDirectory() as folder:
        table, expected = table_in(folder), {}
        for numbers in writes:
            table.write(entries(numbers))
            expected |= entries(numbers)
        assert table.read(entries(range(200))) == expected
        assert bytes_in(folder) <= table.buckets * 512 + len(expected) * (16 + 96)


@given(st.integers(0, 4000), st.binary(max_size=600), st.booleans())
def test_damage_loses_entries_but_never_changes_one(place, noise, is_cut):
    with tempfile.TemporaryDirectory() as folder:
        table, expected = table_in(folder, most_keys=20), entries(range(20))
        table.write(expected)
        before = table.path.read_bytes()
        table.path.write_bytes(before[:place] + noise + (b"" if is_cut else before[place + len(noise) :]))
        for key, value in table.read(expected).items():
            assert value == expected[key], key
        table.write(expected)
        assert len(table.read(expected)) >= 10  # in a bucket full of noise, a new entry may displace another


def test_a_full_cache_keeps_what_it_has_and_a_later_run_takes_the_room(tmp_path):
    first, beside = (table_in(tmp_path, name, 20_000, 100) for name in "ab")
    with pytest.raises(NoRoomError, match="full"):
        first.write(entries(range(1000)))
    kept = first.read(entries(range(1000)))
    assert 100 < len(kept) < 200
    os.utime(first.path, (2**32, 2**32))  # in use, however coarse the clock
    with pytest.raises(NoRoomError, match="full"):
        beside.write(entries(range(50)))
    assert first.read(kept) == kept

    os.utime(first.path, (0, 0))
    beside.write(entries(range(50)))
    assert beside.read(entries(range(50))) == entries(range(50))
    assert bytes_in(tmp_path) <= 20_000
    table_in(tmp_path, "b", 5000).cache.trim()
    assert bytes_in(tmp_path) <= 5000


def fill(folder):
    table = table_in(folder, max_bytes=60_000, most_keys=400)
    with suppress(NoRoomError):
        for first in range(0, 600, 5):
            table.write(entries(range(first, first + 5)))


def test_processes_share_a_table_within_its_bound(tmp_path):
    Job(fill, tmp_path, ranks=3).results()
    table = table_in(tmp_path, max_bytes=60_000, most_keys=400)
    found = table.read(entries(range(600)))
    assert found == entries(range((60_000 - table.buckets * 512) // 112))
    assert bytes_in(tmp_path) <= 60_000


def test_a_paused_writer_does_not_stop_another(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "_LOCK_SECONDS", 0.01)
    table = table_in(tmp_path)
    with table.cache.locked(), pytest.raises(NoRoomError, match="lock"):
        table.write(entries([1]))


def test_a_table_of_version_1_is_read(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    assert table_in(tmp_path, most_keys=3).read(entries(range(5))) == entries(range(3))
