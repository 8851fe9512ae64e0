"""`filter`, `dedupe` and `search` on what `embed` writes."""

import html
import io
import re
import shutil

import numpy as np
import open_clip
import pandas as pd
import pytest
import torch
from PIL import Image

import clipmill
from tests.support.pools import samples_in
from tests.support.samples import encode, pair, pair_shards, picture, tiny_model

MARKUP = '<script>alert("a")</script> {{ 7 * 7 }}'
NEARLY_ONE = 0.9999  # random weights put all pictures near each other


def model_with_weights(folder, seed):
    torch.manual_seed(seed)
    model = open_clip.create_model(tiny_model(folder), load_weights=False)
    torch.save(model.state_dict(), folder / "open_clip_pytorch_model.bin")
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """In the pool, 18 has the bytes of 3, and 19 is 4 as a PNG. The test pictures are 5 and a new one."""
    home = tmp_path_factory.mktemp("curation")
    copies = {
        18: {"jpg": pair(3)[1]["jpg"], "txt": MARKUP.encode()},
        19: {"png": encode(Image.open(io.BytesIO(pair(4)[1]["jpg"]))), "txt": b"this is a photo of a dog"},
    }
    pair_shards(home / "pool", 20, shard_size=8, replace=copies)
    (home / "test").mkdir()
    (home / "test" / "leak.jpg").write_bytes(pair(5)[1]["jpg"])
    picture(99).save(home / "test" / "new.png")
    model_with_weights(home / "model", 0)
    clipmill.embed(home / "model", home / "pool", home / "store", workers=0)
    clipmill.embed(home / "model", home / "test", home / "test-store", workers=0, store_dtype="float16")
    return home


@pytest.fixture(scope="module")
def table(home):
    return pd.read_parquet(home / "store").set_index("key")


def keys_in(subset, table):
    return set(table.index[table.uid.isin([f"{high:016x}{low:016x}" for high, low in np.load(subset).tolist()])])


def sections_of(page):
    """For each heading, the keys under it."""
    parts = re.findall(r"<h2>(.*?)</h2>(.*?)</section>", page.read_text(), re.DOTALL)
    return {heading: re.findall("<code>(.*?)</code>", part) for heading, part in parts}


def test_filter_goes_by_the_score_and_shows_both_sides(home, table, tmp_path):
    subset, page = tmp_path / "top.npy", tmp_path / "top.html"
    assert clipmill.filter("clip_score", subset, metadata_dir=home / "store", fraction=0.3, html=page) == 7
    ranked = list(table.sort_values("score", ascending=False).index)
    assert keys_in(subset, table) == set(ranked[:7])
    assert sections_of(page) == {"Kept": ranked[6::-1], "Dropped": ranked[7:]}
    assert page.read_text().count("<img") == 20
    assert "<script" not in page.read_text()
    assert MARKUP in html.unescape(page.read_text())


def test_the_basic_filter_goes_by_the_stored_captions_and_sizes(home, tmp_path):
    large = encode(picture(0, (200, 200)), "JPEG")
    english = b"this is a photo of a dog"
    samples = {0: {"jpg": large, "txt": english}, 1: {"jpg": large, "txt": b"dog"}, 2: pair(2)[1] | {"txt": english}}
    clipmill.embed(home / "model", pair_shards(tmp_path / "pool", 3, replace=samples), tmp_path / "store", workers=0)
    clipmill.filter("basic_filter", tmp_path / "basic.npy", metadata_dir=tmp_path / "store")
    assert keys_in(tmp_path / "basic.npy", pd.read_parquet(tmp_path / "store").set_index("key")) == {"00000"}


def test_the_page_does_without_pictures_that_have_moved(home, tmp_path, logged):
    clipmill.embed(home / "model", shutil.copytree(home / "pool", tmp_path / "pool"), tmp_path / "store", workers=0)
    (tmp_path / "pool").rename(tmp_path / "moved")
    page = tmp_path / "page.html"
    clipmill.dedupe(tmp_path / "store", tmp_path / "keep.npy", html=page)
    assert "<img" not in page.read_text()
    assert any("lacks the images" in line for line in logged)
    clipmill.dedupe(tmp_path / "store", tmp_path / "keep.npy", html=page, data=tmp_path / "moved")
    assert "<img" in page.read_text()


def test_the_page_of_other_metadata_finds_pictures_by_uid(home, table, tmp_path):
    table[["uid", "score"]].to_parquet(tmp_path / "own.parquet", index=False)
    options = {"metadata_dir": tmp_path, "threshold": 0, "html": tmp_path / "page.html", "data": home / "pool"}
    clipmill.filter("clip_score", tmp_path / "top.npy", **options)
    assert (tmp_path / "page.html").read_text().count("<img") == 20


def test_reshard_takes_what_dedupe_keeps(home, table, tmp_path, cli):
    subset, page = tmp_path / "keep.npy", tmp_path / "keep.html"
    flags = ["--threshold", NEARLY_ONE, "--prefer", "first", "--against", home / "test-store", "--html", page]
    [counts] = cli("dedupe", home / "store", "-o", subset, *flags, "--json")
    assert counts == {"samples": 17, "exact_duplicates": 1, "near_duplicates": 1, "leaks": 1, "missed_fraction": 0}
    sections = sections_of(page)
    assert sorted(sections["Dropped as duplicates"]) == ["00003", "00004", "00018", "00019"]
    assert sections["Dropped as leaks"][0] == "00005"
    assert "leak" in sections["Dropped as leaks"][1]
    cli("reshard", "-i", home / "pool", "-o", tmp_path / "clean", "-s", subset, "-j", 0)
    pictures = sorted(members["jpg"] for members in samples_in(tmp_path / "clean").values())
    assert pictures == sorted(pair(number)[1]["jpg"] for number in range(18) if number != 5)


def test_search_equals_a_dense_ranking(home, table, cli):
    images = np.stack(table.image_embedding)
    queries = [
        (["--text", table.caption["00019"]], table.text_embedding["00019"]),
        (["--image", home / "test" / "leak.jpg"], table.image_embedding["00005"]),
    ]
    for flags, query in queries:
        hits = cli("search", home / "store", *flags, "-k", 30, "--json")
        expected = pd.Series(images @ query, table.index)
        assert sorted(hit["key"] for hit in hits) == list(table.index)
        np.testing.assert_allclose([hit["score"] for hit in hits], expected.sort_values(ascending=False), atol=1e-5)
        np.testing.assert_allclose([hit["score"] for hit in hits], expected[[hit["key"] for hit in hits]], atol=1e-5)
    [hit] = clipmill.search(home / "store", image=Image.open(home / "test" / "leak.jpg"), k=1)
    assert (hit.key, hit.uid, hit.caption) == ("00005", table.uid["00005"], table.caption["00005"])


def test_another_model_and_an_unfinished_store_are_refused(home, tmp_path, cli):
    other, store = model_with_weights(tmp_path / "other", 1), home / "store"
    clipmill.embed(other, home / "test", tmp_path / "store", workers=0)
    assert "another model" in cli("dedupe", store, "-o", tmp_path / "k.npy", "--against", tmp_path / "store", fails=2)
    assert "does not have the weights" in cli("search", store, "--text", "a", "--model", other, fails=2)
    other.rename(tmp_path / "moved")
    assert "Say where that model is" in cli("search", tmp_path / "store", "--text", "a", fails=2)
    assert len(clipmill.search(tmp_path / "store", text="a", model=tmp_path / "moved")) == 2
    assert "not an image" in cli("search", store, "--image", store / "_store.json", fails=2)
    (tmp_path / "store" / "00000000.parquet").unlink()
    flags = ["--name", "no_filter", "--metadata-dir", tmp_path / "store", "--save-path", tmp_path / "k.npy"]
    assert "lacks 1 of its 1 files" in cli("filter", *flags, fails=2)


def test_in_a_bucket(home, bucket):
    store = bucket.upload(home / "store", "store")
    assert clipmill.filter("clip_score", f"{bucket.url}/out/top.npy", metadata_dir=store, fraction=1) == 20
    outputs = {"html": f"{bucket.url}/out/page.html", "dropped": f"{bucket.url}/out/dropped.parquet"}
    clipmill.dedupe(
        store, f"{bucket.url}/out/keep.npy", threshold=NEARLY_ONE, subset=f"{bucket.url}/out/top.npy", **outputs
    )
    assert len(np.load(io.BytesIO(bucket.get("out/keep.npy")))) == 18
    assert len(pd.read_parquet(io.BytesIO(bucket.get("out/dropped.parquet")))) == 2
    assert b"<img" in bucket.get("out/page.html")
    assert clipmill.search(store, text="a dog") == clipmill.search(home / "store", text="a dog")
