"""Subsets of data that has no uids: a sample's uid in a store is the one that every other command finds."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from clipmill import InputError, TrainConfig
from clipmill.data.training_data import open_training_data
from clipmill.embeddings.source import open_source
from clipmill.sources import uid_lists
from clipmill.sources.records import Alone
from clipmill.sources.uids import MARK, sample_uid, uid_of, with_uid
from tests.support.pools import make_pool, pool_members, samples_in, save_uids, uid
from tests.support.samples import encode, pair, picture, tar_bytes, write_tar

STORED = Path(__file__).parents[1] / "stored" / "uids-1"
KEPT = [1, 4, 4, 7, 10]


def members(number):
    return {"jpg": pair(number)[1]["jpg"], "txt": b"item %d" % number}


class Items:
    def __len__(self):
        return 12

    def __getitem__(self, number):
        return members(number)["jpg"], f"item {number}"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The same 12 samples in each form. Sample 0 lacks its caption, and file names and keys repeat."""
    root = tmp_path_factory.mktemp("sources")
    files = [(n // 4, f"{n % 4}.{name}", data) for n in range(12) for name, data in members(n).items()]
    files.remove((0, "0.txt", b"item 0"))
    for part in range(3):
        own = [(name, data) for number, name, data in files if number == part]
        write_tar(root / "tars" / f"{part}.tar", own)
        (root / f"{part}.tar.gz").write_bytes(gzip.compress(tar_bytes(own)))
        (root / "folder" / str(part)).mkdir(parents=True)
        for name, data in own:
            (root / "folder" / str(part) / name).write_bytes(data)
    captions = ["", *(f"item {n}" for n in range(1, 12))]
    # Rows share their pictures.
    pd.DataFrame({"file": [f"folder/0/{n % 2}.jpg" for n in range(12)], "caption": captions}).to_csv(root / "t.csv")
    pd.DataFrame({"image": [members(n)["jpg"] for n in range(12)], "caption": captions}).to_parquet(root / "t.parquet")
    names = {"tars": "tars", "packed": "{0..2}.tar.gz", "folder": "folder", "csv": "t.csv", "parquet": "t.parquet"}
    return {kind: str(root / name) for kind, name in names.items()} | {"imported": f"python:{__name__}:Items"}


def config_of(data, **options):
    return TrainConfig(train_data=str(data), max_damaged_fraction=0.2, workers=0, **options)


def stored_uids(data, **options):
    """As `embed` gives them."""
    source, _ = open_source(config_of(data, **options), Alone())
    return list(map(uid_of, source.read(range(len(source)))))


def subset_of(path, uids):
    np.save(path, np.array([(int(each[:16], 16), int(each[16:], 16)) for each in uids], "u8,u8"))
    return str(path)


def trained_on(data, **options):
    source = open_training_data(config_of(data, **options), Alone()).source
    return [record.members["txt"].decode() for record in source.read(range(len(source)))]


def items(numbers):
    return [f"item {number}" for number in numbers]


@pytest.mark.parametrize("kind", ["tars", "lanes", "packed", "folder", "csv", "parquet", "imported"])
def test_training_finds_the_uids_of_a_store(sources, tmp_path, kind):
    data = sources.get(kind, sources["tars"])
    uids = stored_uids(data)
    assert len(set(uids)) == 12
    subset = subset_of(tmp_path / "keep.npy", [uids[n] for n in KEPT])
    assert trained_on(data, subset=subset, stream=kind == "lanes") == items(KEPT)
    assert stored_uids(data, subset=subset, stream=kind == "lanes") == [uids[n] for n in KEPT]


@pytest.mark.parametrize("kind", ["folder", "table"])
def test_pictures_alone_have_the_uids_that_they_have_with_captions(tmp_path, kind):
    names = [f"{label}/{n}.png" for label in ("cat", "dog") for n in range(2)]
    for number, name in enumerate(names):
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(tmp_path / "pets" / name)
    (tmp_path / "pets/dog/1.json").write_text(json.dumps({"uid": uid(5)}))
    (tmp_path / "pets.csv").write_text("file,label\n" + "".join(f"pets/{name},{name[:3]}\n" for name in names))
    data = tmp_path / ("pets" if kind == "folder" else "pets.csv")
    subset = subset_of(tmp_path / "keep.npy", stored_uids(data)[1:])
    assert trained_on(data, subset=subset, caption_template=["a {c}"]) == ["a cat", "a dog", "a dog"]


def test_a_table_is_chosen_from_by_its_uid_column(sources, tmp_path):
    table = pd.read_parquet(sources["parquet"]).assign(uid=list(map(uid, range(12))))
    table.to_parquet(tmp_path / "t.parquet")
    assert trained_on(tmp_path / "t.parquet", subset=str(save_uids(tmp_path / "keep.npy", KEPT))) == items(KEPT)


@pytest.mark.parametrize("stream", [False, True])
def test_remote_shards_are_read_for_their_uids_but_not_in_a_dry_run(
    sources, bucket, runs, cli, tmp_path, stream, logged
):
    uids = stored_uids(sources["tars"])
    subset = subset_of(tmp_path / f"{stream}.npy", [uids[n] for n in KEPT[stream:]])
    url, cache = bucket.upload(Path(sources["tars"]), "pool"), str(tmp_path / "cache")
    options = {"subset": subset, "data_order": "lanes" if stream else "indexed", "index_cache": cache}
    cli("index", url, "--index-cache", cache)
    cli(*runs.words(train_data=url, max_damaged_fraction=0.2, global_batch_size=4, dry_run=True, **options))
    assert any("takes all uids to be there" in line for line in logged)
    assert not (tmp_path / "cache/uids-1").exists()
    assert trained_on(url, **options) == items(KEPT[stream:])


def test_a_mixture_is_matched_whole_and_the_data_is_read_once(sources, tmp_path, monkeypatch):
    pool = make_pool(tmp_path / "pool", 4, members=lambda n: pool_members(n) | {"txt": b"pool %d" % n})
    data = f"{pool}::{sources['tars']}::{sources['csv']}"
    uids = stored_uids(data)
    first = subset_of(tmp_path / "a.npy", [uids[2], uids[4 + 3], uids[16 + 5]])
    assert trained_on(data, subset=first) == ["pool 2", "item 3", "item 5"]
    monkeypatch.setattr(uid_lists, "sample_uid", None)
    with pytest.raises(InputError, match=r"t\.csv has no sample of --subset"):
        trained_on(data, subset=subset_of(tmp_path / "b.npy", [uids[2], uids[4 + 3]]))


def test_a_subset_of_other_data_is_named(sources, tmp_path, logged):
    others, own = stored_uids(sources["csv"]), stored_uids(sources["tars"])
    with pytest.raises(InputError, match=r"None of the uids .* name and contents"):
        trained_on(sources["tars"], subset=subset_of(tmp_path / "a.npy", others))
    assert trained_on(sources["tars"], subset=subset_of(tmp_path / "b.npy", [*others, own[3]])) == ["item 3"]
    assert "leaves 1 of its 13 samples. Was it made from this data?" in logged[-1]


@pytest.mark.parametrize("flags", [[], ["--shard-size", 4], ["--resize", 16], ["--reencode", "png", "--shuffle"]])
def test_reshard_keeps_the_uids(sources, tmp_path, cli, flags):
    uids = stored_uids(sources["tars"])
    cli("reshard", "-i", sources["tars"], "-o", tmp_path / "all", "-j", 1, *flags)
    assert sorted(stored_uids(tmp_path / "all")) == sorted(uids)
    subset = subset_of(tmp_path / "keep.npy", [uids[n] for n in KEPT])
    for number, data in enumerate((sources["tars"], tmp_path / "all")):
        cli("reshard", "-i", data, "-o", tmp_path / str(number), "-s", subset, "-j", 1, *flags)
        assert sorted(trained_on(tmp_path / str(number))) == sorted(items(KEPT))
        assert sorted(stored_uids(tmp_path / str(number))) == sorted(uids[n] for n in KEPT)


@pytest.mark.parametrize("kind", ["folder", "csv"])
def test_pack_takes_a_subset_and_keeps_the_uids(sources, tmp_path, cli, kind):
    uids = stored_uids(sources[kind])
    subset = subset_of(tmp_path / "keep.npy", [uids[n] for n in KEPT])
    cli("pack", sources[kind], "-o", tmp_path / "out", "--subset", subset, "--resize", 16, "-j", 1)
    found = [(each["txt"].decode(), json.loads(each["json"])["uid"]) for each in samples_in(tmp_path / "out").values()]
    assert sorted(found) == sorted((f"item {n}", uids[n]) for n in KEPT)
    assert "--overwrite" in cli("pack", sources[kind], "-o", tmp_path / "out", "--resize", 16, "-j", 1, fails=2)
    # Beside a pool, packed data is still used whole under the pool's subset.
    data, of_pool = f"{make_pool(tmp_path / 'pool', 4)}::{tmp_path / 'out'}", save_uids(tmp_path / "pool.npy", [3])
    for stream in (False, True):
        assert len(trained_on(data, subset=str(of_pool), stream=stream)) == 1 + len(KEPT)


def test_from_embed_to_a_run_and_its_samples(sources, runs, tmp_path, cli):
    data, tolerant = sources["csv"], ("--max-damaged-fraction", 0.2)
    runs.train("scorer", max_steps=1, warmup=0)
    cli("embed", runs.output_dir / "scorer", "--data", data, "-o", tmp_path / "store", "--workers", 0, *tolerant)
    best = pd.read_parquet(tmp_path / "store").nlargest(4, "score")
    subset = subset_of(tmp_path / "keep.npy", best.uid)
    runs.train(train_data=data, subset=subset, global_batch_size=4, max_steps=1, warmup=0, max_damaged_fraction=0.2)
    for rows in (
        cli("samples", runs.output_dir / "run", "--step", 1, "--json"),
        cli("inspect", data, "--subset", subset, "--list", "-j", 1),
    ):
        assert sorted(row["caption"] for row in rows) == sorted(best.caption)


def test_a_large_member_counts_alike_whether_or_not_it_is_read(tmp_path):
    large = np.random.default_rng(0).bytes(3 << 20)
    write_tar(tmp_path / "pool/0.tar", [("a.png", encode(picture(0))), ("a.txt", b"a"), ("a.mp4", large)])
    whole = sample_uid("a", samples_in(tmp_path / "pool")["a"]).hex()
    assert stored_uids(tmp_path / "pool") == [whole]
    assert trained_on(tmp_path / "pool", subset=subset_of(tmp_path / "keep.npy", [whole])) == ["a"]


@given(st.none() | st.binary(max_size=8) | st.dictionaries(st.sampled_from(["uid", "a"]), st.text(max_size=4)))
def test_a_written_uid_is_found_again_and_the_json_keeps_its_fields(fields):
    stored = {} if fields is None else {"json": fields if isinstance(fields, bytes) else json.dumps(fields).encode()}
    before = sample_uid("key", stored, b"picture")
    written = with_uid(stored, before)
    assert sample_uid("another key", written, b"another picture") == before
    if isinstance(fields, dict):
        assert json.loads(written["json"]).items() >= fields.items()


def by_the_definition(name, *files):
    digests = sorted(xxhash.xxh3_128(data, seed=len(data)).digest() for data in files)
    return xxhash.xxh3_128(name.encode() + b"\0" + b"".join(digests)).hexdigest()[:22] + MARK.hex()


def test_stored_samples_have_the_uids_of_the_definition_and_of_their_stored_subset(tmp_path):
    image = (STORED / "folder/dots/a.png").read_bytes()
    expected = {
        "0.tar": by_the_definition("a", image, b"a dot"),
        "folder": by_the_definition(xxhash.xxh3_128_hexdigest(b"dots/a.png"), image),
        "table.csv": by_the_definition(xxhash.xxh3_128_hexdigest(b"7\0a dot\0folder/dots/a.png"), image),
    }
    for name, own in expected.items():
        assert stored_uids(STORED / name, index_cache=str(tmp_path)) == [own]
        assert trained_on(STORED / name, subset=str(STORED / "subset.npy"), index_cache=str(tmp_path)) == ["a dot"]
