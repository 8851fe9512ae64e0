"""Shards in a bucket or on a web server give what the same shards give on disk."""

import json
import shutil
import tarfile
import time

import pytest

from clipmill.config.train_config import TrainConfig
from clipmill.errors import ClipmillError, InputError
from clipmill.shards.patterns import find_shards
from clipmill.shards.writer import write_shards
from clipmill.sources.mixture import open_parts
from clipmill.sources.records import Alone
from tests.support.pools import all_bytes, make_pool, save_uids
from tests.support.proxy import Proxy, serve_folder
from tests.support.samples import caption, pair, pair_shards, picture, write_tar

BOTH_SERVERS = pytest.mark.parametrize("server", ["moto", pytest.param("minio", marks=pytest.mark.minio)])


def opened(data, **options):
    options = {"data_order": "indexed"} | options
    [source] = open_parts(TrainConfig(train_data=str(data), workers=0, **options), Alone()).sources
    return source


def contents(source):
    return source.fingerprint, [(r.key, r.image, r.members) for r in source.read(range(len(source)))]


@pytest.fixture
def proxy(bucket, monkeypatch):
    with Proxy(bucket.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.mark.parametrize(
    "form",
    ["{url}", "{url}/", "{url}/{{00000..00003}}.tar", "{url}/*.tar", "pipe:aws s3 cp {url}/{{00000..00003}}.tar -"],
)
def test_every_form_of_address_reads_as_the_local_shards(bucket, shards, form):
    assert contents(
        opened(form.format(url=bucket.upload(shards, "my pool" if form == "{url}" else "pool")))
    ) == contents(opened(shards))


@BOTH_SERVERS
@pytest.mark.slow
def test_a_run_through_throttling_and_cuts_has_the_local_bits_and_reads_little(runs, bucket, proxy, tmp_path, server):
    empty_captions = {n: pair(n)[1] | {"txt": b" "} for n in (7, 900)}
    write_shards(tmp_path / "data", ((f"{n:05}", empty_captions.get(n) or pair(n % 50)[1]) for n in range(2000)), 500)
    options = {"read_run": 32, "global_batch_size": 128, "max_steps": 10, "workers": 2}
    runs.finish("local", train_data=tmp_path / "data", **options)
    proxy.throttle = proxy.cut = 0.1
    runs.finish("remote", train_data=bucket.upload(tmp_path / "data", "data"), **options)
    runs.assert_same_bits("remote", "local")
    assert proxy.count("refused") > 2
    assert proxy.count("cut") > 2

    with tarfile.open(tmp_path / "data" / "00000.tar") as archive:
        used = 1280 * archive.getmember("00050.jpg").offset / 50
    assert len(proxy.requests) <= 1280 / 8
    assert used < sum(size for *_, size in proxy.requests) <= 1.1 * used


@pytest.mark.slow
def test_a_bucket_gets_runs_by_default_and_a_run_moves_there_from_disk(runs, bucket, shards, cli):
    url = bucket.upload(shards, "pool")
    cli("index", url)
    for batch_size, read_run in ((100, 1), (1024, 8), (90112, 32)):
        [plan] = cli(*runs.words(train_data=url, global_batch_size=batch_size, dry_run=True, json=True))
        assert plan["read_run"] == read_run
    runs.train("unbroken")
    runs.train(stop_after_step=3)
    runs.train(train_data=url)
    runs.assert_same_bits("run", "unbroken")


def test_a_manifest_spares_a_request_for_each_shard_but_not_the_check(bucket, proxy, cli, tmp_path):
    cli("reshard", "-i", make_pool(tmp_path / "pool", 60), "-o", f"{bucket.url}/out", "--shard-size", 2, "-j", 1)
    proxy.requests.clear()
    assert len(opened(f"{bucket.url}/out")) == 60
    assert len(proxy.requests) < 20
    bucket.delete("out/00000004.tar")
    bucket.put("out/00000009.tar", bucket.get("out/00000009.tar")[:3000])
    with pytest.raises(InputError, match=r"(?s)2 of 30 shards.*04.tar is missing: 2 of its 2.*09.tar is truncated"):
        opened(f"{bucket.url}/out")
    assert len(opened(f"{bucket.url}/out", allow_damaged_shards=True)) == 56


def test_an_index_is_built_once_and_again_for_a_changed_shard(bucket, proxy, tmp_path):
    url = bucket.upload(pair_shards(tmp_path / "data", 20, shard_size=10), "pool")
    source = opened(url)
    proxy.requests.clear()
    opened(url)
    assert sum(size for _, path, _, size in proxy.requests if path.endswith(".tar")) < 10
    time.sleep(1)  # a bucket keeps times in whole seconds
    bucket.put(
        "pool/00001.tar", bucket.get("pool/00001.tar").replace(caption(15).encode(), caption(15).upper().encode())
    )
    with pytest.raises(ClipmillError, match=r"00001\.tar has changed"):
        source.read([15])
    assert opened(url).fingerprint != source.fingerprint


def test_a_read_only_bucket_gets_its_index_in_the_cache(bucket, proxy, tmp_path):
    url = bucket.upload(pair_shards(tmp_path / "data", 20), "pool")
    proxy.interfere = lambda method, _: method == "PUT" and 403
    assert len(contents(opened(url))[1]) == 20
    assert bucket.keys("pool/") == ["00000.tar", "sizes.json"]


@pytest.mark.slow
def test_a_network_fault_never_passes_for_a_damaged_shard(runs, bucket, proxy, shards, monkeypatch):
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "0.2")
    options = {"train_data": bucket.upload(shards, "pool"), "allow_damaged_shards": True, "data_order": "indexed"}
    proxy.interfere = lambda _, path: path.endswith("2.tar") and 500
    with pytest.raises(ClipmillError, match=r"00002\.tar has failed for"):
        runs.train(**options)
    proxy.interfere = lambda _, path: len(runs.lines()) >= 3 and 500
    with pytest.raises(ClipmillError, match="has failed for"):
        runs.train(**options)
    assert runs.saved_steps() == [max(runs.series())]
    proxy.interfere = lambda *_: None
    runs.train(**options)
    runs.train("local")
    runs.assert_same_bits("run", "local")


def test_a_web_server_is_read_by_ranges_or_in_sequence(tmp_path, shards):
    with serve_folder(shards.parent) as server, Proxy(server, throttle=0.2, cut=0.2) as proxy:
        pattern = f"{proxy.endpoint}/{shards.name}/{{00000..00003}}.tar"
        assert contents(opened(pattern, index_cache=str(tmp_path))) == contents(opened(shards))
        with pytest.raises(InputError, match=r"00004\.tar is missing"):
            opened(pattern.replace("3}", "4}"))
        assert proxy.count("cut")
        assert proxy.count("refused")
    with serve_folder(shards, ranges=False) as server, Proxy(server, cut=0.5) as proxy:
        pattern = f"{proxy.endpoint}/{{00000..00003}}.tar"
        with pytest.raises(InputError, match="Pass --stream"):
            contents(opened(pattern))
        assert sorted(contents(opened(pattern, stream=True))[1]) == contents(opened(shards))[1]


@BOTH_SERVERS
@pytest.mark.slow
def test_resharding_between_buckets_gives_the_local_bytes_and_continues(
    bucket, proxy, cli, tmp_path, server, monkeypatch
):
    save_uids(make_pool(tmp_path / "pool", 40) / "subset.npy", [*range(0, 40, 2), 4, 99])
    url, flags = bucket.upload(tmp_path / "pool", "pool"), ["--shard-size", 4, "--shuffle", "-j", 1]
    cli("reshard", "-i", tmp_path / "pool", "-o", tmp_path / "local", "-s", tmp_path / "pool/subset.npy", *flags)
    words = ["reshard", "-i", url, "-o", f"{bucket.url}/out", "-s", f"{url}/subset.npy", *flags]
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "0")
    proxy.interfere = lambda method, path: method == "PUT" and path.endswith("out/00000003.tar") and 500
    assert "has failed" in cli(*words, fails=1)
    assert "is unfinished" in cli("inspect", f"{bucket.url}/out", fails=2)
    proxy.interfere = lambda method, path: method == "PUT" and path.endswith("out/00000002.tar") and 500
    cli(*words, "--part", "0/2")
    cli(*words, "--part", "1/2")
    cli(*words, "--merge")
    assert all_bytes(bucket.download("out", tmp_path / "remote")) == all_bytes(tmp_path / "local")
    assert cli("inspect", f"{bucket.url}/out", "--strict", "--json", "-j", 1)[0]["decoded"] == 21

    proxy.interfere = lambda *_: None
    assert "--overwrite" in cli(*words, "--seed", 1, fails=2)
    cli(*words, "--shard-size", 100, "--overwrite")
    assert [key for key in bucket.keys("out/") if ".tar" in key] == [".clipmill-index/00000000.tar.idx", "00000000.tar"]


@pytest.mark.parametrize("source", ["pictures", "tables/pairs.csv", "loose.tar.gz"])
def test_packing_between_buckets_gives_the_local_shards(bucket, cli, tmp_path, source):
    root = tmp_path / "input"
    for folder in ("pictures", "tables"):
        (root / folder).mkdir(parents=True)
    for number in range(6):
        picture(number).save(root / f"pictures/{number} é.png")
        (root / f"pictures/{number} é.txt").write_text(caption(number))
    rows = [f"..\\Pictures\\{number} é.png,{caption(number)}" for number in range(7)]
    (root / "tables/pairs.csv").write_text("\n".join(["image,caption", *rows]))
    shutil.make_archive(root / "loose", "gztar", root / "pictures")
    [local] = cli("pack", root / source, "-o", tmp_path / "local", "--json", "-j", 1)
    [remote] = cli("pack", f"{bucket.upload(root, 'in')}/{source}", "-o", f"{bucket.url}/out", "--json", "-j", 2)
    assert remote == local
    assert local["samples"] == 6
    assert bucket.get("out/00000000.tar") == (tmp_path / "local/00000000.tar").read_bytes()


def test_nested_folders_follow_meta_json_and_invent_no_shard(bucket, tmp_path, logged):
    root = tmp_path / "data"
    for name, first in (("b/deep", 0), ("a", 100)):
        (pair_shards(root / name, 30, shard_size=10, first=first) / "sizes.json").unlink()
    (root / "b/deep/00000.tar").unlink()
    (root / "b/deep/00001.tar").rename(root / "b/unnumbered.tar")
    (root / "no tars").mkdir()
    (root / "a/meta.json").write_text(json.dumps({"output_shard_count": 2, "output_shard_format": "{:05d}.tar"}))
    for data in (root, bucket.upload(root, "pool")):
        keys = [int(key) for key, *_ in contents(opened(data))[1]]
        assert keys == [*range(100, 120), *range(20, 30), *range(10, 20)]
        assert "does not list these shards" in logged.pop()
    (root / "a/00001.tar").unlink()
    with pytest.raises(InputError, match=r"a/00001\.tar is missing"):
        opened(root)


def test_a_shard_that_is_replaced_by_one_of_its_size_is_noticed_despite_its_manifest(bucket, cli, tmp_path):
    cli("reshard", "-i", make_pool(tmp_path / "pool", 4), "-o", f"{bucket.url}/out", "-j", 1)
    source, data = opened(f"{bucket.url}/out"), bucket.get("out/00000000.tar")
    source.read([0])
    time.sleep(1.1)  # a bucket's times are whole seconds
    bucket.put("out/00000000.tar", data)
    assert source.read([0]) == opened(f"{bucket.url}/out").read([0])
    bucket.put("out/00000000.tar", data.replace(caption(3).encode(), caption(3).upper().encode()))
    with pytest.raises(ClipmillError, match="has changed"):
        source.read([3])
    assert opened(f"{bucket.url}/out").fingerprint != source.fingerprint


def test_a_copy_without_its_indexes_gets_them_before_step_one_and_needs_no_listing(bucket, proxy, cli, tmp_path):
    cli("reshard", "-i", make_pool(tmp_path / "pool", 6), "-o", tmp_path / "out", "--shard-size", 2, "-j", 1)
    shutil.rmtree(tmp_path / "out/.clipmill-index")
    url = bucket.upload(tmp_path / "out", "out")
    proxy.interfere = lambda _, path: "list-type" in path and 403
    assert len(opened(url)) == 6
    assert len(bucket.keys("out/.clipmill-index/")) == 3


def test_globs_match_in_a_bucket_what_they_match_on_disk(bucket, tmp_path):
    for name in ("0.tar", "a/1.tar", "a/b/2.tar", "v1.0/3.tar", ".trash/4.tar", "d[v1]/5.tar"):
        write_tar(tmp_path / name, [])
    url = bucket.upload(tmp_path, "pool")
    for pattern in ("**/*.tar", "*", "*/*.tar", "a/**", "d[v1]", "?/b"):
        remote, local = (
            sorted(path.removeprefix(root) for path in find_shards(f"{root}/{pattern}"))
            for root in (url, str(tmp_path))
        )
        assert remote == local
    bucket.put("pool//6.tar", b"")
    with pytest.raises(InputError, match="doubled slash"):
        find_shards(url)


def test_an_index_that_is_read_in_pages_gives_the_same_samples(bucket, tmp_path):
    write_shards(tmp_path, ((f"{n}", {"jpg": b"%d" % n, "txt": b"a"}) for n in range(1200)), 1200)
    numbers = [*range(105, 125), 0, 700, 1199]
    assert [record.image for record in opened(bucket.upload(tmp_path, "data")).read(numbers)] == [
        b"%d" % n for n in numbers
    ]
