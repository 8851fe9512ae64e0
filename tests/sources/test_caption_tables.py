"""`--caption-table`: new captions by uid, drawn against the samples' own."""

import json
import os
import pickle
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from clipmill import InputError, TrainConfig
from clipmill.data.split import split_pairs
from clipmill.data.training_data import open_training_data
from clipmill.sources import caption_table
from clipmill.sources.caption_table import CaptionTable
from clipmill.sources.captions import Captions
from clipmill.sources.records import Alone
from tests.support.pools import make_pool, pool_members, samples_in, save_uids, uid
from tests.support.samples import picture, tiny_coca

ROWS = [(uid(0), "new 0"), (uid(1), 'new, "one"'), (uid(2), "néw 2"), (uid(2), "other 2")]


def members(number):
    """The last of 20 has no caption."""
    return pool_members(number) | {"txt": b"own %d" % number if number < 19 else b""}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return make_pool(tmp_path_factory.mktemp("pool"), 20, members=members)


def save_table(path, numbers, word="new"):
    pd.DataFrame({"uid": list(map(uid, numbers)), "caption": [f"{word} {n}" for n in numbers]}).to_parquet(path)
    return str(path)


@pytest.fixture
def table(tmp_path):
    return save_table(tmp_path / "new.parquet", range(5, 25))


def opened(path, column=None):
    return CaptionTable.open(str(path), column, None, Alone())


def drawn(data, seeds=range(400), **options):
    """For each sample, how often it gets each caption."""
    config = TrainConfig(train_data=str(data), workers=0, **options)
    source, captions = (
        pickle.loads(pickle.dumps(open_training_data(config, Alone()).source)),
        Captions.from_options(config),
    )
    return [Counter(captions.choose(record, seed) for seed in seeds) for record in source.read(range(len(source)))]


def write_forms(folder):
    frame = pd.DataFrame(ROWS, columns=["uid", "caption"])
    frame.assign(score=0.5)[::-1].to_parquet(folder / "a.parquet")
    frame.groupby("uid").agg(list).reset_index().to_parquet(folder / "lists.parquet")
    frame.to_csv(folder / "indexed.csv")
    frame.rename(columns={"uid": "UID", "caption": "blip2"}).to_csv(
        folder / "excel.csv", sep=";", index=False, encoding="utf-16"
    )
    frame.to_csv(folder / "bare.tsv", sep="\t", index=False, header=False)
    frame.assign(uid=frame.uid.str.upper()).to_json(folder / "a.jsonl", orient="records", lines=True)
    (folder / "keyed.json").write_text(json.dumps(frame.groupby("uid").caption.agg(list).to_dict()))
    (folder / "parts").mkdir()
    (folder / "parts/empty.jsonl").touch()
    for number in range(2):
        frame[number::2].to_csv(folder / f"parts/{number}.csv", index=False)
    return [*folder.iterdir(), folder / "parts/{0..1}.csv"]


def test_every_form_of_a_table_gives_the_same_captions_and_digest(tmp_path, bucket):
    tables = list(map(opened, [*write_forms(tmp_path), bucket.upload(tmp_path / "parts", "parts")]))
    for each in tables:
        found = [each.captions_of(bytes.fromhex(uid(number))) for number in range(4)]
        assert found == [["new 0"], ['new, "one"'], ["néw 2", "other 2"], []]
    assert len({each.digest for each in tables}) == 1


def test_a_stored_sorted_table_opens():
    stored = CaptionTable(Path(__file__).parents[1] / "stored/caches/captions-1")
    assert stored.captions_of(bytes.fromhex(uid(2))) == ["néw 2", "other 2"]
    hashes = (xxhash.xxh3_128_intdigest(bytes.fromhex(key) + text.encode()) for key, text in ROWS)
    assert int(stored.digest, 16) == sum(hashes) % 2**128


UIDS = st.builds(lambda *ends: bytes([ends[0], *[ends[1]] * 14, ends[2]]), *[st.sampled_from([0, 32, 255])] * 3)


@given(rows=st.lists(st.tuples(UIDS, st.text("abé", min_size=1, max_size=3)), min_size=1, max_size=12), other=UIDS)
def test_a_table_is_looked_up_like_a_dictionary(tmp_path_factory, rows, other):
    path = tmp_path_factory.mktemp("table") / "t.jsonl"
    path.write_text("".join(json.dumps({"uid": key.hex(), "caption": text}) + "\n" for key, text in rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(caption_table, "_ENTRIES_AT_ONCE", 5)
        found = opened(path)
    for wanted in (other, *(key for key, _ in rows)):
        assert found.captions_of(wanted) == sorted(text for key, text in rows if key == wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("key,caption\n1,a\n", "needs one column named uid"),
        (f"uid,caption,synthetic_caption\n{uid(5)},a,b\n", "Name it with --caption-table-key"),
        (f"uid,caption\n{uid(5)},a\n12,b\n", r"(?s)1 of 2 rows.*line 3: its uid '12'"),
        (f"uid,caption\n{uid(5)},\n", "has no captions"),
        (f"uid,caption\n{uid(99)},a\n", "for none of the 20 samples"),
        (f"uid,caption\n{uid(5)},a\n", "5.0% have no caption at all"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_wrong_table_is_refused(pool, tmp_path, text, message, stream):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        drawn(pool, caption_table=str(tmp_path / "t.csv"), stream=stream, max_damaged_fraction=0.01)


def test_wrong_options_are_refused(pool, table, runs, cli, tmp_path):
    for options, message in (
        ({"caption_table_prob": 1}, "no effect without --caption-table"),
        ({"caption_table": table + "x"}, "no caption table at"),
        ({"caption_table": table, "caption_table_key": "captoin"}, "Did you mean caption"),
        ({"caption_table": table, "json_text_key": "alt"}, "--json-text-key"),
        ({"caption_table": table, "recipe": "supcon", "global_batch_size": 4}, "--caption-table"),
    ):
        assert message in cli(*runs.words(train_data=pool, dry_run=True, **options), fails=2)
    assert "Add --caption-table" in cli("reshard", "-i", pool, "-o", tmp_path / "a", "--caption-table-prob", 1, fails=2)


@pytest.mark.parametrize("stream", [False, True])
def test_the_draw_follows_the_probability(pool, table, stream, logged):
    counts = drawn(pool, caption_table=table, caption_table_prob=0.25, stream=stream)
    assert any("75.0% of" in line and "estimated from 20 samples; 95.0% have" in line for line in logged)
    assert counts[:5] == [{f"own {n}": 400} for n in range(5)]
    assert counts[19] == {"new 19": 400}
    for number in range(5, 19):
        assert set(counts[number]) == {f"own {number}", f"new {number}"}
        assert 75 < counts[number][f"new {number}"] < 125
    for probability, word in ((0, "own"), (1, "new")):
        counts = drawn(pool, range(20), caption_table=table, caption_table_prob=probability, stream=stream)
        assert counts[5:] == [*({f"{word} {n}": 20} for n in range(5, 19)), {"new 19": 20}]


def test_a_column_of_the_old_captions_is_warned_of(pool, tmp_path, logged):
    rows = [{"uid": uid(n), "text": f"own {n}", "blip2": f"new {n}"} for n in range(19)]
    pd.DataFrame(rows).to_parquet(table := str(tmp_path / "both.parquet"))
    drawn(pool, [], caption_table=table, caption_table_key="blip2", max_damaged_fraction=0.1)
    assert not any("only repeats" in line for line in logged)
    drawn(pool, [], caption_table=table, max_damaged_fraction=0.1)
    assert any("only repeats their own captions" in line for line in logged)


def test_each_source_has_its_own_table_beside_its_subset(pool, table, tmp_path):
    subset = str(save_uids(tmp_path / "keep.npy", [6, 19]))
    counts = drawn(f"{pool}::{pool}", [0], caption_table=f"{table}::", caption_table_prob=1, subset=f"{subset}::")
    assert [text for each in counts for text in each] == ["new 6", "new 19", *(f"own {n}" for n in range(19))]


def test_held_out_samples_are_scored_on_their_own_captions(pool, table):
    config = TrainConfig(train_data=str(pool), caption_table=table, caption_table_prob=1, val_fraction=0.5, workers=0)
    _, held_out = split_pairs(config, open_training_data(config, Alone()), Alone())
    records = [record for record in held_out.source.read(range(held_out.count)) if int(record.key) < 19]
    assert len(records) > 5
    assert list(map(held_out.captions.all_of, records)) == [[f"own {int(record.key)}"] for record in records]


def test_another_captioner_gives_bare_pictures_their_captions(tmp_path, cli):
    (pictures := tmp_path / "pictures").mkdir()
    for number in range(4):
        picture(number).save(pictures / f"{number}.png")
    rows = [{"uid": row["uid"], "text": Path(row["origin"]).name} for row in cli("inspect", pictures, "--uids")]
    pd.DataFrame(rows).to_csv(tmp_path / "t.csv", index=False)
    flags = "--caption-table", tmp_path / "t.csv", "-j", 1
    assert [row["caption"] for row in cli("inspect", pictures, "--list", *flags)] == [f"{n}.png" for n in range(4)]
    assert cli("inspect", pictures, "--json", *flags)[0]["caption_tables"][0]["covered"] == 4


def test_from_caption_to_training_and_scoring(runs, cli, tmp_path, shards):
    quick, store = ("--data", shards, "--workers", 0, "--subset", tmp_path / "few.npy"), tmp_path / "captions"
    uids = [row["uid"] for row in cli("inspect", shards, "--uids")[:4]]
    np.save(tmp_path / "few.npy", uids)
    runs.train("coca", model=tiny_coca(tmp_path / "coca"), max_steps=1, warmup=0)
    cli("caption", runs.output_dir / "coca", *quick, "-o", store)
    expected = list(pd.read_parquet(store).caption)
    assert all(expected)
    counts = drawn(shards, [0], caption_table=str(store), caption_table_prob=1)
    assert [text for each in counts[:4] for text in each] == expected
    flags = "--caption-table", store, "--caption-table-prob", 1
    cli("embed", runs.output_dir / "coca", *quick, "-o", tmp_path / "scores", *flags)
    assert list(pd.read_parquet(tmp_path / "scores").caption) == expected
    (store / "00000000.parquet").rename(store / "other.parquet")
    with pytest.raises(InputError, match="lacks 1 of its 1 files"):
        opened(store)


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_resumes_exactly_with_the_same_table_only(runs, pool, table, cli, tmp_path, stream):
    train = partial(runs.train, train_data=pool, stream=stream, global_batch_size=10, max_steps=2, warmup=0)
    train("whole", caption_table=table)
    train(caption_table=table, stop_after_step=1)
    with pytest.raises(InputError, match="other content"):
        train(caption_table=save_table(tmp_path / "other.parquet", range(5, 25), "other"))
    with pytest.raises(InputError, match=r"--caption-table-prob was 0\.5"):
        train(caption_table=table, caption_table_prob=0.6)
    pd.read_parquet(table)[::-1].to_csv(tmp_path / "moved.csv", index=False)
    train(caption_table=tmp_path / "moved.csv")
    runs.assert_same_bits("whole", "run")
    rows = [row for step in (1, 2) for row in cli("samples", runs.output_dir / "run", "--step", step, "--json")]
    assert all(int(row["caption"][4:]) == int(row["key"]) for row in rows)
    assert {row["caption"][:3] for row in rows if 5 <= int(row["key"]) < 19} == {"own", "new"}


def own_cache(folder):
    os.environ["XDG_CACHE_HOME"] = str(folder / os.environ["RANK"])


@pytest.mark.slow
def test_ranks_that_share_no_disk_train_on_the_same_captions(runs, pool, table, tmp_path):
    options = {"train_data": pool, "caption_table": table, "max_steps": 2}
    runs.train("one", **options)
    runs.finish("two", ranks=2, before=partial(own_cache, tmp_path), workers=1, **options)
    assert runs.series("two") == pytest.approx(runs.series("one"), rel=1e-4)


def test_reshard_writes_one_drawn_caption(pool, table, cli, tmp_path, logged):
    def reshard(name, *flags, fails=None):
        result = cli("reshard", "-i", pool, "-o", tmp_path / name, "-j", 1, "--caption-table", *flags, fails=fails)
        return result if fails else samples_in(tmp_path / name)

    samples = reshard("a", table)
    new = [n for n in range(20) if samples[f"{n:012}"] != members(n)]
    assert 5 <= min(new) < max(new) == 19
    assert 3 < len(new) < 13
    assert any(f"75.0% of the samples, and {len(new)} got" in line for line in logged)
    for number in new[:-1]:
        assert samples[f"{number:012}"]["txt"] == b"new %d" % number
        assert json.loads(samples[f"{number:012}"]["json"]) == {"uid": uid(number), "original_caption": f"own {number}"}
    assert reshard("b", table, "--shard-size", 3, "--shuffle") == samples
    assert "--overwrite" in reshard("a", table, "--caption-table-prob", 1, fails=2)
    assert "none of the 20" in reshard("c", save_table(tmp_path / "none.parquet", [99]), fails=2)
    assert not list((tmp_path / "c").glob("*.tar"))
