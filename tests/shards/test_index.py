import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipmill.cli import main
from clipmill.errors import InputError
from clipmill.shards import index, manifest, validation
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.layouts import Layout
from clipmill.shards.manifest import ShardFacts
from clipmill.shards.patterns import find_shards
from tests.support.samples import pair_shards, write_tar


@pytest.fixture
def scanned(monkeypatch):
    names, scan = [], index.scan_shard
    monkeypatch.setattr(index, "scan_shard", lambda shard: names.append(os.path.basename(shard)) or scan(shard))
    return names


def counts(folder, cache=None, processes=1):
    return [summary.count for summary in validation.summarize_shards(find_shards(str(folder)), cache, processes)]


def test_only_changed_shards_and_broken_indexes_are_scanned_again(tmp_path, scanned):
    pair_shards(tmp_path, 9, shard_size=3)
    assert counts(tmp_path) == counts(tmp_path) == [3, 3, 3]
    assert len(scanned) == 3
    write_tar(tmp_path / "00000.tar", [("a.jpg", b"1"), ("a.txt", b"2")])
    broken = tmp_path / index.FOLDER_NAME / "00002.tar.idx"
    broken.write_bytes(broken.read_bytes()[:-1])
    assert counts(tmp_path) == [1, 3, 3]
    assert scanned[3:] == ["00000.tar", "00002.tar"]


def test_the_index_goes_to_the_users_cache_if_it_cannot_go_beside_the_data(tmp_path, scanned):
    pair_shards(tmp_path, 3)
    (tmp_path / index.FOLDER_NAME).write_text("a file, so that not even root can write inside it")
    assert counts(tmp_path) == counts(tmp_path) == [3]
    assert len(scanned) == 1


def test_a_chosen_cache_leaves_the_data_untouched_and_a_pool_gives_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "_BYTES_WORTH_A_POOL", 0)
    pair_shards(tmp_path / "data", 7, shard_size=3)
    assert counts(tmp_path / "data", str(tmp_path / "cache"), processes=2) == [3, 3, 1]
    assert len(list(tmp_path.glob("cache/*/*.idx"))) == len(list(tmp_path.rglob("*.idx"))) == 3


def test_the_index_command(tmp_path, capsys):
    assert main(["index", str(pair_shards(tmp_path, 7, shard_size=3)), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"samples": 7, "shards": 3}


def test_braces_globs_and_folders_name_the_same_shards(tmp_path):
    folder = pair_shards(tmp_path / "a b" / "nested", 6, shard_size=2)
    (folder / "._00000.tar").write_text("macOS")
    (folder / "loop").symlink_to(tmp_path)
    for source in (f"{folder}/{{00000..00002}}.tar", f"{folder}/0*", f"{tmp_path}/*/*/0000{{0,[12]}}.tar", tmp_path):
        assert find_shards(str(source)) == [str(folder / f"0000{n}.tar") for n in range(3)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("/nowhere/{0..3}.tar", "No tar shards"),
        ("/nowhere/{0..3.tar", "braces"),
        ("/nowhere/{0..99999999999}.tar", "more than 20,000,000"),
        ("/nowhere/0.tar.gz", "Decompress"),
        ("pipe:cat 0.tar", "only `train` reads"),
    ],
)
def test_wrong_patterns(source, expected):
    with pytest.raises(InputError, match=expected):
        find_shards(source)


UIDS = st.sampled_from(["ab" * 16, "0" * 32, "CD" * 16, "ab" * 15, 7])
FIELDS = st.recursive(
    UIDS, lambda inner: st.dictionaries(st.sampled_from(["uid", 'x"uid', "{", "a"]), inner), max_leaves=6
)


@given(FIELDS, st.sampled_from([None, 4]))
def test_the_uid_is_the_one_that_a_json_parser_finds(fields, indent):
    uid = fields.get("uid") if isinstance(fields, dict) else None
    expected = bytes.fromhex(uid) if isinstance(uid, str) and len(uid) == 32 else None
    assert index.uid_in(json.dumps(fields, indent=indent).encode()) == expected


def test_a_vast_manifest_reads_in_pieces_as_json_does_and_damage_shows(tmp_path, monkeypatch):
    layouts = [[Layout(("jpg", "txt"), (), count, "a", False)] for count in (3, 5)]
    shards = [
        ShardFacts(f"{n}é.tar", 3 + n % 2 * 2, n, f"{n:032x}", f"{n << 64:032x}", layouts[n % 2]) for n in range(30_000)
    ]
    manifest.write_manifest(tmp_path, "job", shards)
    monkeypatch.setattr(manifest, "MANY_SHARDS", 1000)
    text = (tmp_path / "manifest.json").read_text()
    for spelling in (text, text.replace("\n", "\r\n"), json.dumps(json.loads(text), indent=2)):
        (tmp_path / "manifest.json").write_text(spelling)
        found = find_shards(str(tmp_path), manifests=(read := manifest.ManifestCache()))
        catalog = ShardCatalog.from_manifests(found, read)
        assert list(found) == [f"{tmp_path}/{shard.name}" for shard in shards]
        assert catalog.counts(lambda _: True).tolist() == [shard.samples for shard in shards]
        assert [s.digest for s in catalog.summaries(range(30_000)).values()] == [shard.digest for shard in shards]
    for spelling in (text[:-3], text[:2_000_000], text.replace('"7', '"../7'), text.replace(", 1]", ", 2]")):
        (tmp_path / "manifest.json").write_text(spelling)
        with pytest.raises(InputError, match="is damaged"):
            find_shards(str(tmp_path))
