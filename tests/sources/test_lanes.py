"""Shards that are read whole: what a job asks of the bucket, and which samples it gets."""

import gzip
import json
import os
import shutil
import time
from collections import Counter
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch
import yaml

from clipmill.checkpoint.checksum import save_sealed
from clipmill.config.train_config import TrainConfig
from clipmill.data.loader import StepLoader
from clipmill.data.order_options import cache_indexed_shards, with_chosen_order
from clipmill.data.training_data import open_training_data
from clipmill.errors import ClipmillError, InputError
from clipmill.sources.captions import Captions
from clipmill.sources.records import Alone
from tests.support.pools import img2dataset_pool, make_pool, pool_members, save_uids
from tests.support.proxy import Proxy
from tests.support.samples import caption, pair_shards

BOTH_SERVERS = pytest.mark.parametrize("server", ["moto", pytest.param("minio", marks=pytest.mark.minio)])


class Keys:
    def sample(self, record, seed):
        return int(record.key)

    def collate(self, samples):
        return {"keys": torch.tensor(samples)}


def load(data, steps, rows=range(10), **options):
    """The keys and the damage of those steps, as one rank of a batch of 10 gets them."""
    config = TrainConfig(train_data=str(data), global_batch_size=10, read_run=1, **options)
    opened = open_training_data(config, Alone())
    config = with_chosen_order(config, opened, world_size=2)
    cache_indexed_shards(config, opened, 10 * steps, world_size=1)
    loader = StepLoader(opened.source, opened.sampler(config), Keys())
    with loader.stream(range(steps), [rows], 0, torch.device("cpu")) as stream:
        loaded = list(stream)
    keys = [key for step in loaded for key in step.micro_batches[0]["keys"].tolist()]
    return keys, [damage for step in loaded for damage in step.damaged]


def tar_requests(proxy):
    return [size for _, path, _, size in proxy.requests if path.endswith(".tar")]


def own_cache(folder):
    os.environ["XDG_CACHE_HOME"] = f"{folder}/{os.environ.get('RANK')}"


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def proxy(bucket, monkeypatch):
    with Proxy(bucket.endpoint, interfere=lambda method, _: method == "PUT" and 403) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """200 samples in 20 shards."""
    return img2dataset_pool(tmp_path_factory.mktemp("pool"), 200)


@BOTH_SERVERS
@pytest.mark.parametrize("kept", [range(200), [n for n in range(200) if n % 10 in (1, 4, 8)]], ids=["all", "subset"])
def test_two_passes_download_each_shard_once(bucket, proxy, pool, tmp_path, kept, server):
    subset = str(save_uids(tmp_path / "subset.npy", kept)) if len(kept) < 200 else None
    url, steps = bucket.upload(pool, "pool"), len(kept) // 10
    ranks = [
        load(url, 2 * steps, rows, subset=subset, shard_cache=str(tmp_path / f"node-{rows.start}"))[0]
        for rows in (range(5), range(5, 10))
    ]
    for own in (slice(5 * steps), slice(5 * steps, None)):
        assert sorted(ranks[0][own] + ranks[1][own]) == list(kept)
    assert ranks[0][: 5 * steps] != ranks[0][5 * steps :]
    whole = Counter(path for _, path, _, size in proxy.requests if path.endswith(".tar") and size > 1)
    assert whole.pop(f"/{bucket.name}/pool/00000000.tar") == 3  # each launch also looks at its first samples
    assert list(whole.values()) == [1] * 19
    assert ranks[0] == load(pool, 2 * steps, range(5), subset=subset, stream=True)[0]


@BOTH_SERVERS
def test_stats_files_cost_one_request_each_and_survive_faults(bucket, proxy, pool, server):
    url = bucket.upload(pool, "my pool+é")
    config = TrainConfig(train_data=url)
    assert len(open_training_data(config, Alone()).source) == 200
    assert sum(path.endswith("_stats.json") for _, path, *_ in proxy.requests) == 20 + 1
    proxy.cut = proxy.throttle = 0.2
    assert len(open_training_data(config, Alone()).source) == 200


def test_a_cache_that_is_too_small_changes_no_sample(bucket, proxy, pool, tmp_path, logged):
    url, size = bucket.upload(pool, "pool"), (pool / "00000000.tar").stat().st_size
    expected = load(pool, 3, stream=True, shuffle_block=20)
    for bound in (2.5 * size, 0.5 * size):
        folder = tmp_path / str(bound)
        assert load(url, 3, shard_cache=str(folder), shard_cache_gb=bound / 1e9, shuffle_block=20) == expected
        assert "without the cache" in logged[-1]


def test_a_dry_run_downloads_no_shard_and_counting_is_done_once(runs, bucket, proxy, cli, tmp_path, logged):
    url = bucket.upload(make_pool(tmp_path / "pool", 120, shard_size=40), "pool")
    for subset in (save_uids(tmp_path / "subset.npy", range(60)), None):
        [plan] = cli(*runs.words(train_data=url, subset=subset, dry_run=True, json=True))
        assert plan["data_order"] == "lanes"
    assert max(tar_requests(proxy)) < (tmp_path / "pool/00000000.tar").stat().st_size / 3
    assert any("Counting downloads 3 shard(s)" in line and "estimate" in line for line in logged)
    assert "clipmill index" in cli(*runs.words(train_data=url, data_order="indexed", dry_run=True), fails=2)
    assert "--data-order indexed" in cli(*runs.words(train_data=url, val_fraction=0.2, dry_run=True), fails=2)
    assert sorted(load(url, 12)[0]) == list(range(120))
    assert sum(size > 100_000 for size in tar_requests(proxy)) == 3
    assert cli(*runs.words(train_data=url, dry_run=True, json=True))[0]["samples"] == 120


def test_a_dry_run_downloads_no_shard_of_an_evaluation(runs, bucket, proxy, cli, tmp_path, logged):
    pool = make_pool(tmp_path / "pool", 10, members=lambda n: pool_members(n) | {"cls": b"%d" % (n % 2)})
    (pool / "classnames.txt").write_text("cat\ndog\n")
    (tmp_path / "packed").mkdir()
    (tmp_path / "packed/0.tar.gz").write_bytes(gzip.compress((pool / "00000000.tar").read_bytes()))
    url, packed = bucket.upload(pool, "pool"), bucket.upload(tmp_path / "packed", "packed") + "/0.tar.gz"
    for options in (
        {"val_data": url, "val_num_samples": 5, "best_metric": "val_loss"},
        {"val_data": packed},
        {"zeroshot_data": url},
    ):
        cli(*runs.words(dry_run=True, json=True, eval_every_steps=2, **options))
    assert not [size for _, path, _, size in proxy.requests if ".tar" in path[-7:] and size > 8]
    assert not any("no effect" in line for line in logged)
    assert "nosuch" in cli(*runs.words(dry_run=True, val_data=f"{url}/nosuch.tar"), fails=2)


def test_what_a_command_once_gave_in_place_of_a_shard_is_not_kept(pool, tmp_path):
    (busy := tmp_path / "busy").write_text("<html>503</html>")
    (script := tmp_path / "get").write_text(f"case $1 in *1.tar) cat {busy} && exit;; esac 2>/dev/null; cat $1")
    command = f"pipe:sh {script} {pool}/{{00000000..00000001}}.tar"
    with pytest.raises(ClipmillError, match="is damaged"):
        load(command, 2)
    busy.unlink()
    assert sorted(load(command, 2)[0]) == list(range(20))


def test_parquet_files_give_counts_and_may_list_the_samples_in_another_order(tmp_path, logged):
    pool = img2dataset_pool(tmp_path / "pool", 30, stats=False)
    table = pq.read_table(pool / "00000001.parquet")
    pq.write_table(table.take(list(range(11))[::-1]), pool / "00000001.parquet")
    assert sorted(load(pool, 3, stream=True)[0]) == list(range(30))
    assert not any("Counting" in line for line in logged)
    kept = [3, 3, 3, 10, 11, 12, 13, 25, 26, 29]
    assert sorted(load(pool, 1, stream=True, subset=str(save_uids(tmp_path / "subset.npy", kept)))[0]) == kept


def test_wrong_counts_and_unusable_samples_are_replaced_alike_on_any_ranks_and_reported(tmp_path, logged):
    odd = {21: {"jpg": b"no caption"}, 22: pool_members(22) | {"txt": b" "}}
    pool = make_pool(tmp_path / "pool", 40, members=lambda n: odd.get(n) or pool_members(n))
    (pool / "sizes.json").write_text(json.dumps({f"{n:08}.tar": count for n, count in enumerate((12, 8, 10, 10))}))
    keys, damaged = load(pool, 4, stream=True)
    assert set(keys) == set(range(40)) - {18, 19, 21, 22}
    assert sorted(damage.key for damage in damaged) == ["sample 11", "sample 12", "sample 2"]
    for text in ("has 10 samples, not the 12", "has 10 samples, not the 8", "have an empty caption"):
        assert any(text in line for line in logged)
    assert load(pool, 4, range(3, 4), stream=True)[0] == keys[3::10]


def test_missing_and_cut_shards_are_named_before_step_one(bucket, proxy, tmp_path):
    url = bucket.upload(img2dataset_pool(tmp_path / "pool", 40), "pool")
    bucket.delete("pool/00000001.tar")
    bucket.put("pool/00000002.tar", bucket.get("pool/00000002.tar")[:700])
    with pytest.raises(InputError, match=r"(?s)2 of 4 shards.*01.tar is missing.*02.tar is truncated"):
        load(url, 1)
    keys, damaged = load(url, 3, allow_damaged_shards=True)
    assert set(keys) == {*range(10), *range(30, 40)}
    assert len(damaged) == 10
    bucket.put("pool/00000003.tar", b"")
    with pytest.raises(InputError, match=r"03.tar is empty: its 10 samples are lost"):
        load(url + "/{00000000,00000003}.tar", 1)


def test_a_network_fault_in_lanes_skips_nothing(bucket, proxy, pool, monkeypatch):
    url, expected = bucket.upload(pool, "pool"), load(pool, 20, stream=True)
    with monkeypatch.context() as patch:
        patch.setenv("CLIPMILL_RETRY_SECONDS", "0.1")
        proxy.interfere = lambda _, path: path.endswith("07.tar") and 500
        with pytest.raises(ClipmillError, match=r"07\.tar has failed"):
            load(url, 20, allow_damaged_shards=True)
    proxy.interfere, proxy.cut, proxy.throttle = lambda *_: None, 0.1, 0.1
    assert load(url, 20) == expected


def test_compressed_shards_and_commands_have_the_order_of_plain_ones(pool, tmp_path, logged):
    for shard in pool.glob("*.tar"):
        (tmp_path / f"{shard.name}.gz").write_bytes(gzip.compress(shard.read_bytes()))
    expected, pattern = load(pool, 25, stream=True), "{00000000..00000019}"
    assert load(f"pipe:cat {pool}/{pattern}.tar", 25) == expected
    assert not any("Counting" in line for line in logged)
    assert load(f"{tmp_path}/{pattern}.tar.gz", 25) == expected
    assert load(f"pipe:cd {tmp_path}; gzip -dc {pattern}.tar.gz", 25) == expected
    assert sorted(load(pool, 3, stream=True, max_train_samples=30)[0]) == list(range(30))


@pytest.mark.slow
def test_a_killed_run_goes_on_with_other_ranks_and_workers_and_no_index_changes_that(runs, bucket, pool, cli, tmp_path):
    url, options = bucket.upload(pool, "pool"), {"max_steps": 20, "save_every_steps": 2}
    runs.train("unbroken", train_data=pool, stream=True, lanes=8, **options)
    job = runs.start(ranks=2, before=partial(own_cache, tmp_path), train_data=url, workers=1, **options)
    job.wait_until(lambda: runs.saved_steps())
    job.kill()
    cli("index", url)
    runs.finish(ranks=3, before=partial(own_cache, tmp_path / "later"), train_data=url, **options)
    assert runs.series() == pytest.approx(runs.series("unbroken"), rel=2e-3)
    ours, theirs = (cli("samples", runs.output_dir / name, "--step", 17, "--json") for name in ("run", "unbroken"))
    assert len(ours) == 12
    assert [row | {"shard": None} for row in ours] == [row | {"shard": None} for row in theirs]


@pytest.mark.slow
def test_a_captioner_learns_its_words_from_shards_in_lanes(runs, bucket, pool):
    assert runs.train(train_data=bucket.upload(pool, "pool"), recipe="caption", max_steps=1).finished
    assert "boat" in (runs.output_dir / "run/vocabulary.json").read_text()


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_that_the_first_release_began_keeps_its_order(runs, bucket, shards, stream, logged):
    url = bucket.upload(shards, "pool")
    runs.train(train_data=url, stream=stream, data_order="legacy", stop_after_step=2)
    stored = runs.latest()
    for name in ("data_order", "lanes", "shuffle_block"):
        del stored["run"]["config"][name]
    save_sealed(stored, runs.checkpoints() / "step_2.pt")
    for key in bucket.keys("pool/.clipmill-index"):
        bucket.delete(f"pool/.clipmill-index{key}")
    logged.clear()
    assert runs.train(train_data=url, stream=stream).finished
    assert any(("read in sequence" if stream else "read in random order") in line for line in logged)


@pytest.mark.slow
def test_indexes_and_matches_are_made_once_for_ranks_that_share_no_disk(runs, bucket, proxy, pool, tmp_path):
    url, subset = bucket.upload(pool, "pool"), save_uids(tmp_path / "subset.npy", range(0, 200, 2))
    options = {"train_data": url, "subset": subset, "max_steps": 2, "before": partial(own_cache, tmp_path)}
    runs.finish("lanes", ranks=2, **options)
    assert sum(path.endswith(".parquet") for _, path, *_ in proxy.requests) <= 21
    proxy.requests.clear()
    runs.finish("indexed", ranks=2, data_order="indexed", **options)
    assert tar_requests(proxy).count(1 << 16) == 20  # the first request of each scan
    assert len(list((tmp_path / "1").rglob("*.tar.idx"))) == 20


def test_a_match_is_kept_in_an_index_cache_in_a_bucket(bucket, proxy, pool, tmp_path):
    proxy.interfere = lambda *_: None
    options = {"subset": str(save_uids(tmp_path / "subset.npy", range(10))), "index_cache": f"{bucket.url}/cache"}
    expected = load(url := bucket.upload(pool, "pool"), 1, **options)
    shutil.rmtree(tmp_path / "cache")
    proxy.requests.clear()
    assert load(url, 1, **options) == expected
    assert not any(path.endswith(".parquet") for _, path, *_ in proxy.requests)


def test_indexed_shards_that_fit_are_downloaded_once(bucket, proxy, cli, tmp_path):
    cli("reshard", "-i", make_pool(tmp_path / "pool", 40), "-o", tmp_path / "out", "--shard-size", 10, "-j", 1)
    url = bucket.upload(tmp_path / "out", "out")
    assert load(url, 12) == load(tmp_path / "out", 12)
    assert sum(size > 1 for size in tar_requests(proxy)) == 4


def test_a_large_indexed_shard_arrives_in_the_background(bucket, proxy, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("clipmill.shards.pool._WORTH_WAITING_BYTES", 0)
    cli("reshard", "-i", make_pool(tmp_path / "pool", 10), "-o", tmp_path / "out", "-j", 1)
    url = bucket.upload(tmp_path / "out", "out")
    assert load(url, 2) == load(tmp_path / "out", 2)
    deadline = time.monotonic() + 60
    while not list((tmp_path / "cache").rglob("*.tar")):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    proxy.requests.clear()
    assert load(url, 2) == load(tmp_path / "out", 2)
    assert max(tar_requests(proxy), default=0) <= 1


@pytest.mark.parametrize("stream", [False, True])
def test_each_source_has_its_own_subset_captions_and_weight(runs, cli, tmp_path, stream):
    pool = img2dataset_pool(tmp_path / "pool", 30, members=lambda n: pool_members(n, {"alt": f"alt {n}"}))
    shop, subset = pair_shards(tmp_path / "shop", 6, first=100), save_uids(tmp_path / "top.npy", range(0, 30, 5))
    expected = {f"alt {n}" for n in range(0, 30, 5)} | {caption(n) for n in range(100, 106)}
    shared = TrainConfig(train_data=f"{pool}::{shop}", subset=str(subset), json_text_key="alt", stream=stream)
    records = open_training_data(shared, Alone()).source.read(range(12))
    assert {Captions.from_options(shared).choose(record, 0) for record in records} == expected

    [found] = cli(
        "inspect", f"{pool}::{shop}", "--json-text-key", "alt::", "--subset", f"{subset}::", "--json", "-j", 1
    )
    assert found["decoded"] == 12

    sources = [{"data": str(shop), "weight": 3}, {"data": str(pool), "subset": str(subset), "json-text-key": "alt"}]
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump({"train_data": sources, "stream": stream}))
    cli(*runs.words(train_data=None, config=tmp_path / "mix.yaml", max_steps=2))
    rows = [row for step in (1, 2) for row in cli("samples", runs.output_dir / "run", "--step", step, "--json")]
    assert {row["caption"] for row in rows} == expected
    assert sum(row["caption"].startswith("alt") for row in rows) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_data": [{"data": "a", "wieght": 2}]}, "Did you mean weight"),
        ({"train_data": [{"subset": "a.npy"}]}, "needs `data`"),
        ({"train_data": "a::b::c", "subset": "a.npy::"}, "has 2 parts, and --train-data has 3"),
        ({"data_order": "random"}, "give indexed or lanes"),
    ],
)
def test_wrong_options_of_a_source_are_named(runs, options, message):
    with pytest.raises(InputError, match=message):
        runs.train(**options)
