"""`embed` and `caption --data`, against the libraries' own models, pandas and DuckDB."""

import io
import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import open_clip
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import clipmill
from clipmill.cli import main
from clipmill.embeddings import writer
from clipmill.embeddings.store import Store
from tests.support.pools import img2dataset_pool, uid
from tests.support.processes import Job
from tests.support.published import embed_with_transformers, tiny_transformers_model
from tests.support.runs import command
from tests.support.samples import caption, pair, pair_shards, picture, tiny_coca, tiny_model

QUICK = "--workers", 0, "--device", "cpu"


def with_weights(name):
    torch.manual_seed(0)
    model = open_clip.create_model(name, load_weights=False)
    torch.save(model.state_dict(), Path(name.removeprefix("local-dir:"), "open_clip_pytorch_model.bin"))
    return name


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return with_weights(tiny_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(writer, "_SMALLEST_PART", 16)


def use_small_parts():
    writer._SMALLEST_PART = 16


def die_in_the_third_part():
    from clipmill.evaluation.embedding_columns import EmbeddingColumns

    compute = EmbeddingColumns.compute

    def dying(self, batch, rows):
        if rows[0]["record"] == 40:
            os.kill(os.getpid(), signal.SIGKILL)
        return compute(self, batch, rows)

    use_small_parts()
    EmbeddingColumns.compute = dying


def pictures_of(numbers):
    return [Image.open(io.BytesIO(pair(number)[1]["jpg"])) for number in numbers]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.parquet")}


def assert_embeddings(table, images, texts):
    np.testing.assert_allclose(np.stack(table.image_embedding), images, atol=2e-6)
    np.testing.assert_allclose(np.stack(table.text_embedding), texts, atol=2e-6)
    np.testing.assert_allclose(table.score, (images * texts).sum(1), atol=2e-6)


def test_it_equals_open_clip_and_pandas_and_duckdb_read_it(trained, shards, tmp_path, small_parts):
    result = clipmill.embed(trained, shards, tmp_path / "store", workers=2, batch_size=7)
    assert (result.samples, result.left_out) == (100, 0)
    model, _, transform = open_clip.create_model_and_transforms(trained)
    captions = list(map(caption, range(100)))
    with torch.no_grad():
        images = model.eval().encode_image(torch.stack(list(map(transform, pictures_of(range(100))))), normalize=True)
        texts = model.encode_text(open_clip.get_tokenizer(trained)(captions), normalize=True)
    table = pd.read_parquet(tmp_path / "store")
    assert list(table.key) == [f"{number:05}" for number in range(100)]
    assert list(table.caption) == captions
    assert table.uid.nunique() == 100
    assert list(zip(table.original_width, table.original_height, strict=True)) == [picture(n).size for n in range(100)]
    assert_embeddings(table, images.numpy(), texts.numpy())
    query = "SELECT list_dot_product(image_embedding, text_embedding) FROM read_parquet(?) ORDER BY record"
    scores = duckdb.execute(query, [str(tmp_path / "store" / "*.parquet")]).fetchall()
    np.testing.assert_allclose(np.ravel(scores), table.score, atol=1e-6)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_it_equals_transformers(kind, shards, tmp_path, cli):
    tiny_transformers_model(tmp_path / "model", kind)
    cli("embed", f"hf:{tmp_path / 'model'}", "--data", shards, "-o", tmp_path / "store", *QUICK)
    expected = embed_with_transformers(tmp_path / "model", pictures_of(range(100)), list(map(caption, range(100))))
    assert_embeddings(pd.read_parquet(tmp_path / "store"), *(each.numpy() for each in expected))


@pytest.mark.slow
def test_the_files_are_the_same_on_three_ranks_and_after_a_kill(trained, shards, tmp_path, cli, small_parts):
    def words(name):
        return "embed", trained, "--data", shards, "-o", tmp_path / name, "--batch-size", 8, *QUICK

    cli(*words("alone"))
    assert Job(command, words("killed"), die_in_the_third_part).wait() == [-signal.SIGKILL]
    assert len(files_in(tmp_path / "killed")) == 2
    with pytest.raises(clipmill.InputError, match="lacks 5 of its 7 files"):
        Store.open(tmp_path / "killed")
    first = (tmp_path / "killed" / "00000000.parquet").stat()
    job = Job(command, words("killed"), ranks=3)  # with the part size of the first launch
    assert job.wait() == [0, 0, 0], job.stderr
    assert files_in(tmp_path / "killed") == files_in(tmp_path / "alone")
    assert (tmp_path / "killed" / "00000000.parquet").stat().st_ino == first.st_ino
    assert sorted(os.listdir(tmp_path / "killed")) == sorted(os.listdir(tmp_path / "alone"))


def test_it_reads_and_writes_a_bucket_in_both_layouts(trained, bucket, tmp_path, cli, small_parts):
    img2dataset_pool(tmp_path / "pool", 40)
    url = bucket.upload(tmp_path / "pool", "pool")
    cli("embed", trained, "--data", tmp_path / "pool", "-o", tmp_path / "local", *QUICK)
    words = "embed", trained, "--data", url, "-o", f"{bucket.url}/store", "--shard-cache", tmp_path / "cache", *QUICK
    cli(*words, "--layout", "datacomp", "--arch", "b32")
    cli(*words, "--layout", "clip-retrieval")
    store, table = bucket.download("store", tmp_path / "store"), pd.read_parquet(tmp_path / "local")
    assert files_in(store) == files_in(tmp_path / "local")
    assert list(table.uid) == list(map(uid, range(40)))
    images, texts = (np.stack(table[f"{side}_embedding"]).astype(np.float16) for side in ("image", "text"))

    metadata = pd.concat(map(pd.read_parquet, sorted(store.glob("_datacomp_b32/*.parquet"))))
    assert list(metadata.text) == list(table.caption)
    assert list(metadata.clip_b32_similarity_score) == list(table.score)
    arrays = [np.load(path) for path in sorted(store.glob("_datacomp_b32/*.npz"))]
    np.testing.assert_array_equal(np.concatenate([each["b32_img"] for each in arrays]), images)
    np.testing.assert_array_equal(np.concatenate([each["b32_txt"] for each in arrays]), texts)

    copy = store / "_clip_retrieval"
    assert list(pd.read_parquet(copy / "metadata").image_path) == list(table.key)
    np.testing.assert_array_equal(np.concatenate(list(map(np.load, sorted(copy.glob("img_emb/*.npy"))))), images)
    np.testing.assert_array_equal(np.concatenate(list(map(np.load, sorted(copy.glob("text_emb/*.npy"))))), texts)


@pytest.mark.parametrize("source", ["tars", "folder", "table"])
@pytest.mark.parametrize("captioned", [{0, 2, 3}, set()])
def test_captions_are_optional(source, captioned, trained, tmp_path, cli):
    data = tmp_path / "data"
    if source == "tars":
        pair_shards(data, 6, replace={n: {"jpg": pair(n)[1]["jpg"]} for n in set(range(6)) - captioned})
    else:
        data.mkdir()
        for number in range(6):
            picture(number).save(data / f"{number}.png")
    if source == "folder":
        for number in captioned:
            (data / f"{number}.txt").write_text(caption(number))
    if source == "table":
        rows = pd.DataFrame(
            [{"image": f"{n}.png", "caption": caption(n) if n in captioned else None} for n in range(6)]
        )
        rows.dropna(axis=1, how="all").to_csv(data := data / "table.csv", index=False)
    cli("embed", trained, "--data", data, "-o", tmp_path / "store", "--store-dtype", "float16", *QUICK)
    table, store = pd.read_parquet(tmp_path / "store"), Store.open(tmp_path / "store")
    assert table.caption.dropna().to_dict() == {number: caption(number) for number in captioned}
    assert set(table.score.dropna().index) == captioned
    [batch] = store.batches(["image_embedding", "text_embedding"])
    lengths = {name: np.linalg.norm(store.vectors(batch, name), axis=1) for name in batch.schema.names}
    np.testing.assert_allclose(lengths["image_embedding"], 1, atol=2e-3)
    np.testing.assert_allclose(lengths["text_embedding"], [n in captioned for n in range(6)], atol=2e-3)
    assert [record.key for record in store.open_source().read(range(6))] == list(table.key)


def test_damaged_pictures_are_listed_and_too_many_stop_it(trained, tmp_path, cli, small_parts):
    data = pair_shards(tmp_path / "data", 40, replace={n: {"jpg": b"<html>", "txt": b"a"} for n in range(16, 32)})
    words = "embed", trained, "--data", data, "-o", tmp_path / "store", *QUICK
    assert "over --max-damaged-fraction" in cli(*words, fails=2)
    result = clipmill.embed(trained, data, tmp_path / "store", workers=0, max_damaged_fraction=0.5)
    assert (result.samples, result.left_out) == (24, 16)
    assert list(pd.read_parquet(tmp_path / "store").record) == [*range(16), *range(32, 40)]
    listed = (tmp_path / "store" / "_left_out" / "00000001.jsonl").read_text().splitlines()
    assert [json.loads(line)["key"] for line in listed] == [f"{number:05}" for number in range(16, 32)]


def test_the_damage_limit_is_of_the_whole_data_and_covers_broken_captions(trained, tmp_path, small_parts):
    members = {n: b"{broken" if n >= 48 else b'{"alt": "a boat"}' for n in range(64)}
    data = pair_shards(
        tmp_path / "data", 64, replace={n: {"jpg": pair(n)[1]["jpg"], "json": members[n]} for n in members}
    )
    embed = partial(clipmill.embed, trained, data, tmp_path / "store", workers=0, json_text_key="alt")
    assert embed(max_damaged_fraction=0.25).left_out == 16
    (tmp_path / "store" / "00000003.parquet").unlink()
    assert embed(max_damaged_fraction=0.25).left_out == 16
    with pytest.raises(clipmill.InputError, match="16 samples cannot be read, which is over"):
        embed()


def test_a_source_without_the_mixtures_json_key_keeps_its_texts(trained, tmp_path):
    alts = {n: {"jpg": pair(n)[1]["jpg"], "json": b'{"alt": "a boat"}'} for n in range(2)}
    data = f"{pair_shards(tmp_path / 'a', 2, replace=alts)}::{pair_shards(tmp_path / 'b', 2)}"
    clipmill.embed(trained, data, tmp_path / "store", workers=0, json_text_key="alt")
    assert list(pd.read_parquet(tmp_path / "store").caption) == ["a boat", "a boat", caption(0), caption(1)]


def test_a_tables_rows_name_their_files_and_an_edit_is_noticed(trained, tmp_path):
    picture(0).save(tmp_path / "p.0.png")
    (table := tmp_path / "table.csv").write_text("image,caption,price\np.0.png,a hat,1\n")
    embed = partial(clipmill.embed, trained, table, tmp_path / "store", workers=0, layout="clip-retrieval")
    embed()
    assert list(pd.read_parquet(tmp_path / "store" / "_clip_retrieval" / "metadata").image_path) == ["p.0.png"]
    assert embed().samples == 1
    table.write_text("image,caption,price\np.0.png,a hat,2\n")
    with pytest.raises(clipmill.InputError, match="have been changed"):
        embed()


def test_a_store_is_not_mixed_with_anything_else(trained, model, shards, tmp_path, cli):
    def embed(name=trained, data=shards, *more, folder=tmp_path / "store", fails=2):
        return cli("embed", name, "--data", data, "-o", folder, *QUICK, *more, fails=fails)

    embed(fails=None)
    before, other = files_in(tmp_path / "store"), pair_shards(tmp_path / "other", 5)
    assert "with another model" in embed(model)
    assert "with another model" in embed(trained, shards, "--force-quick-gelu")
    assert "from other data" in embed(trained, other)
    assert 'with --precision "fp32"' in embed(trained, shards, "--precision", "amp_bf16")
    assert "holds other files" in embed(trained, shards, "--overwrite", folder=other)
    assert "has a caption under --text-key" in embed(
        trained, pair_shards(tmp_path / "t", 2, replace=_ALT), "--text-key=x"
    )
    embed(trained, shutil.copytree(shards, tmp_path / "moved"), fails=None)
    assert files_in(tmp_path / "store") == before
    embed(trained, other, "--overwrite", fails=None)
    assert len(pd.read_parquet(tmp_path / "store")) == 5
    with pytest.raises(clipmill.InputError, match="Did you mean workers"):
        clipmill.embed(trained, shards, tmp_path / "store", worker=1)


_ALT = {number: {"jpg": pair(number)[1]["jpg"], "alt": b"a boat"} for number in range(2)}


def test_captions_of_shards_equal_those_of_single_pictures(tmp_path, cli, small_parts):
    coca, data = with_weights(tiny_coca(tmp_path / "coca")), pair_shards(tmp_path / "data", 20)
    paths = [tmp_path / f"{number}.jpg" for number in range(20)]
    for number, path in enumerate(paths):
        path.write_bytes(pair(number)[1]["jpg"])
    printed = cli("caption", coca, "--max-length", 3, *paths, "--json", "--device", "cpu")
    words = "caption", coca, "--data", data, "-o", tmp_path / "table", *QUICK
    cli(*words, "--max-length", 3)
    table = pd.read_parquet(tmp_path / "table")
    assert list(table.caption) == [line["caption"] for line in printed]
    cli("embed", coca, "--data", data, "-o", tmp_path / "store", *QUICK)
    assert list(table.uid) == list(pd.read_parquet(tmp_path / "store").uid)
    assert "with --max-length 3" in cli(*words, fails=2)
    assert "--data with -o" in cli("caption", coca, "--data", data, fails=2)


@pytest.mark.parametrize("name", ["embed", "caption"])
def test_submit_checks_and_fills_in_the_script(name, capsys):
    words = ["submit", "--dry-run", "--nodes=2", "--", name, "logs/run", "--data", "s3://pool", "-o", "my store"]
    assert main(words) == 0
    script = capsys.readouterr().out
    assert f"export CLIPMILL_COMMAND={name}\n" in script
    assert "set -- logs/run --data s3://pool -o 'my store'\n" in script
    assert main([*words, "--batch-size=0"]) == 2
    assert main([*words, "--overwrite"]) == 2


@given(st.integers(1, 2 * 10**10))
def test_parts_are_small_enough_to_share_and_to_lose(records):
    size = writer.usual_part_size(records)
    assert 256 <= size <= 16384
    assert size == 256 or records // size >= 256
