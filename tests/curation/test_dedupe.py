"""`dedupe` on made-up embeddings, against a dense matrix of cosines."""

import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clipmill
from clipmill.curation import neighbours
from tests.support.pools import save_uids


def unit(matrix):
    return (matrix / np.linalg.norm(matrix, axis=-1, keepdims=True)).astype("f4")


def write(folder, vectors, **columns):
    """In two files. A uid is the row's number."""
    folder.mkdir(exist_ok=True)
    uids = [f"{row:032x}" for row in range(len(vectors))]
    frame = pd.DataFrame({"uid": uids, "image_embedding": list(vectors), **columns})
    frame[: len(frame) // 2 + 1].to_parquet(folder / "a.parquet")
    frame[len(frame) // 2 + 1 :].to_parquet(folder / "b.parquet")
    return folder


def kept_rows(folder, **options):
    clipmill.dedupe(folder, folder / "keep.npy", **options)
    return np.load(folder / "keep.npy")["f1"].tolist()


def near(vectors, spread, seed=1):
    return unit(vectors + spread * unit(np.random.default_rng(seed).normal(size=vectors.shape)))


def random_vectors(count, width=32, seed=0):
    return unit(np.random.default_rng(seed).normal(size=(count, width)))


@pytest.fixture
def clustered(monkeypatch):
    monkeypatch.setattr(neighbours, "EXACT_ROWS", 100)
    monkeypatch.setattr(neighbours, "FEW_TARGETS", 10)
    monkeypatch.setattr(neighbours, "TILE", 128)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(1, 60), st.integers(0, 5), st.integers(1, 20), st.sampled_from([0.8, 0.95]))
def test_it_equals_a_greedy_pass_over_all_pairs(tmp_path_factory, seed, count, target_count, tile, threshold):
    draws, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("pool")
    pictures, scores = draws.integers(0, count, count), draws.integers(0, 9, count).astype("f4")
    vectors, targets = random_vectors(count, 3, seed)[pictures], random_vectors(target_count, 3, seed + 1)
    expected = []
    for row in np.argsort(-scores, kind="stable"):
        if not (np.concatenate([targets, vectors[expected]]) @ vectors[row] >= threshold).any():
            expected.append(row)
    write(folder, 3 * vectors, score=scores, picture_id=pictures)
    against = [write(folder / "targets", targets)] if target_count else []
    with mock.patch.object(neighbours, "TILE", tile):
        assert kept_rows(folder, threshold=threshold, against=against) == sorted(expected)


def test_clusters_find_pairs_across_their_borders(tmp_path, clustered):
    originals = random_vectors(1500)
    write(tmp_path, np.concatenate([originals, near(originals, 0.25)]))
    result = clipmill.dedupe(tmp_path, tmp_path / "keep.npy")
    assert 1485 <= result.near_duplicates <= 1500
    hasty = clipmill.dedupe(tmp_path, tmp_path / "keep.npy", probes=1)
    assert hasty.near_duplicates < result.near_duplicates - 40
    assert hasty.missed_fraction == pytest.approx(2 * (1500 - hasty.near_duplicates) / hasty.samples, rel=0.3)
    assert kept_rows(tmp_path, exact=True) == list(range(1500))


def test_clusters_find_leaks(tmp_path, clustered):
    vectors = random_vectors(2000)
    write(tmp_path, vectors)
    kept = kept_rows(tmp_path, against=write(tmp_path / "test", near(vectors[:300], 0.1)), leaks_only=True)
    assert kept == list(range(300, 2000))


@pytest.mark.parametrize("spread", [0, 0.1])
def test_a_huge_group_leaves_one_and_takes_linear_work(tmp_path, clustered, spread):
    others = random_vectors(1000)
    write(tmp_path, np.concatenate([others, near(np.repeat(others[:1], 5000, axis=0), spread)]))
    with mock.patch.object(
        neighbours.Neighbours, "_note", autospec=True, side_effect=neighbours.Neighbours._note
    ) as note:
        assert kept_rows(tmp_path) == list(range(1000))
    assert sum(call.args[3].size for call in note.call_args_list) < 6000**2 / 20


def test_with_clusters_every_dropped_picture_has_a_kept_match(tmp_path, clustered):
    """The vectors are so dense that chains of matches run through all the clusters."""
    vectors = random_vectors(3000, 4)
    kept = kept_rows(write(tmp_path / "pool", vectors), dropped=tmp_path / "dropped.parquet", probes=2)
    dropped = pd.read_parquet(tmp_path / "dropped.parquet")
    rows, matches = ([int(uid, 16) for uid in dropped[name]] for name in ("uid", "match_uid"))
    assert sorted(rows + kept) == list(range(3000))
    assert set(matches) <= set(kept)
    assert dropped.cosine.min() >= 0.95
    np.testing.assert_allclose(dropped.cosine, (vectors[rows] * vectors[matches]).sum(1), atol=1e-6)
    assert (np.tril(vectors[kept] @ vectors[kept].T, -1) >= 0.95).sum() < len(kept) / 20


@pytest.fixture
def captioned(tmp_path):
    """Rows 0 to 2 have the same bytes, 3 is a larger copy of them, and 4 is another picture."""
    vectors = random_vectors(2)[[0, 0, 0, 0, 1]]
    vectors[3] = near(vectors[3], 0.1)
    columns = {"caption": list("abaca"), "score": [0.1, 0.3, 0.2, None, 0.0], "picture_id": [7, 7, 7, 8, 9]}
    return write(tmp_path / "pool", vectors, **columns, original_width=[9, 9, 9, 20, 9], original_height=9)


def test_which_of_a_group_is_kept(captioned, tmp_path, cli):
    [counts] = cli("dedupe", captioned, "-o", tmp_path / "keep.npy", "--json")
    assert counts == {"samples": 2, "exact_duplicates": 2, "near_duplicates": 1, "leaks": 0, "missed_fraction": 0}
    assert kept_rows(captioned) == [1, 4]
    assert kept_rows(captioned, prefer="first") == [0, 4]
    assert kept_rows(captioned, prefer="size") == [3, 4]
    assert kept_rows(captioned, keep_captions=True) == [1, 2, 3, 4]
    assert kept_rows(captioned, threshold=1) == [1, 3, 4]
    np.save(tmp_path / "some.npy", np.array([(0, 0), (0, 3)], "u8,u8"))
    assert kept_rows(captioned, subset=tmp_path / "some.npy") == [0]


def test_a_leak_takes_all_its_copies_and_captions(captioned, tmp_path):
    first, second = (write(tmp_path / str(row), near(random_vectors(2)[[row]], 0.1)) for row in (0, 1))
    assert kept_rows(captioned, against=first, keep_captions=True) == [4]
    assert kept_rows(captioned, against=second, leaks_only=True) == [0, 1, 2, 3]
    assert kept_rows(captioned, against=[second, first], dropped=tmp_path / "dropped.parquet") == []
    dropped = pd.read_parquet(tmp_path / "dropped.parquet").sort_values("uid")
    assert list(dropped.match_store) == [str(first)] * 4 + [str(second)]
    assert set(dropped.reason) == {"leak"}


def test_a_uid_that_a_leak_shares_is_left_out(tmp_path, logged):
    vectors, some = random_vectors(3), tmp_path / "some.npy"
    pool = write(tmp_path / "pool", vectors, uid=[f"{number:032x}" for number in (0, 0, 2)])
    np.save(some, np.array([(0, 0), (0, 2), (0, 2)], "u8,u8"))
    assert kept_rows(pool, against=write(tmp_path / "test", vectors[:1]), subset=some) == [2]
    assert any("1 sample(s)" in line and "repeat an earlier uid" in line for line in logged)
    assert any("lists each only once" in line for line in logged)


def test_it_reads_datacomps_embeddings(tmp_path):
    pd.DataFrame({"uid": [f"{row:032x}" for row in range(3)], "text": "a"}).to_parquet(tmp_path / "a.parquet")
    vectors = random_vectors(2).astype("f2")
    np.savez(tmp_path / "a.npz", l14_img=vectors[[0, 0, 1]], b32_img=vectors[[0, 1, 1]])
    assert kept_rows(tmp_path) == [0, 2]
    assert kept_rows(tmp_path, arch="b32") == [0, 1]


def test_mistakes(captioned, tmp_path, cli, clustered, monkeypatch):
    def error(*flags, folder=captioned):
        return cli("dedupe", folder, "-o", tmp_path / "keep.npy", *flags, fails=2)

    assert "less than or equal to 1" in error("--threshold", 95)
    assert "would drop every sample" in error("--against", captioned)
    assert "without --against" in error("--leaks-only")
    assert "without --html" in error("--data", tmp_path)
    assert "is a folder" in error("--html", tmp_path)
    assert "two outputs" in error("--html", tmp_path / "keep.npy")
    assert "Put it elsewhere" in error("--dropped", captioned / "dropped.parquet")
    assert "no samples of --subset" in error("--subset", save_uids(tmp_path / "other.npy", [5]))
    assert "of width 8" in error("--against", write(tmp_path / "narrow", random_vectors(3, 8)))
    assert "zero or not finite" in error(folder=write(tmp_path / "zero", np.zeros((3, 8))))
    assert "no .parquet files" in error(folder=tmp_path / "nowhere")
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert "[dedupe] extra" in error(folder=write(tmp_path / "large", random_vectors(200)))
    assert not (tmp_path / "keep.npy").exists()
