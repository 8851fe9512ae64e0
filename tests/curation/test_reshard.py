import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import webdataset
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from clipmill.curation.output import OutputFolder
from clipmill.curation.reshard_copy import ShardCopier
from clipmill.errors import InputError
from clipmill.images.blur import blur_boxes
from clipmill.images.decode import decode_image
from clipmill.shards import pool as pool_module
from tests.support import sabotage
from tests.support.pools import all_bytes, make_pool, pool_members, read_back, rejected, samples_in, save_uids, uid
from tests.support.processes import Job
from tests.support.runs import command
from tests.support.samples import encode

CHECKOUT = Path(__file__).parents[2]
WANTED = [0, 1, 1, 1, 2, 7, 12, 13, 13, 21, 29, 30, 34, 900, 900, 901]
FACE = [[0.2, 0.2, 0.7, 0.7]]
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return make_pool(tmp_path_factory.mktemp("pool"), 35)


@pytest.fixture
def words(pool, tmp_path):
    subset = save_uids(tmp_path / "subset.npy", WANTED)
    return lambda name, *more: ["reshard", "-i", pool, "-o", tmp_path / name, "-s", subset, "--shard_size", 4, *more]


def test_datacomps_files(words, tmp_path):
    script = [sys.executable, CHECKOUT / "tools" / "resharder.py", *map(str, words("out", "-j", 2)[1:])]
    done = subprocess.run(script, capture_output=True, text=True, check=True)
    out, copies = tmp_path / "out", Counter(n for n in WANTED if n < 35)
    assert samples_in(out) == {f"{uid(n)}-{k}": pool_members(n) for n, count in copies.items() for k in range(count)}
    assert [len(shard) for shard in read_back(out)] == [4, 4, 4, 1]
    assert json.loads((out / "00000003_stats.json").read_text()) == {"successes": 1}
    assert json.loads((out / "sizes.json").read_text()) == {f"{n:08}.tar": 4 if n < 3 else 1 for n in range(4)}
    assert (out / "sample_ids.npy").read_bytes() == (tmp_path / "subset.npy").read_bytes()
    meta = json.loads((out / "meta.json").read_text())
    expected = {"shard_size": "4", "num_shards": "None", "apply_blur": "False", "output_shard_format": "{:08d}.tar"}
    expected |= {
        "processed_count": 35,
        "output_count": 13,
        "output_shard_count": 4,
        "blur_count": 0,
        "worker_success": 2,
    }
    assert {key: meta[key] for key in expected} == expected
    assert (out / "missing_uids.txt").read_text().split() == sorted([uid(900), uid(901)])
    assert "2 uid(s) are not in the pool" in done.stderr
    assert done.stdout.startswith("13 samples in 4 shard(s); 2 uid")


@pytest.mark.slow
def test_webdataset_and_open_clips_loader_read_the_shards_and_sizes(cli, pool, tmp_path):
    cli("reshard", "-i", pool, "-o", tmp_path, "--shard-size", 10, "--shuffle")
    pattern = f"{tmp_path}/{{00000000..00000003}}.tar"
    samples = list(webdataset.WebDataset(pattern, shardshuffle=False).decode("pil"))
    assert {sample["json"]["uid"] for sample in samples} == set(map(uid, range(35)))
    program = """
import sys, open_clip
from open_clip_train import data, params
options = params.parse_args(["--train-data", sys.argv[1], "--batch-size", "7", "--workers", "0"])
options.world_size, options.rank = 1, 0
transform, traits = open_clip.image_transform(16, is_train=True), open_clip.model_traits.CLIP_TRAITS
loader = data.get_wds_dataset(options, transform, True, tokenizer=open_clip.tokenize, model_traits=traits).dataloader
print(data.get_dataset_size(sys.argv[1]), sum(len(batch["image"]) for batch in loader))
"""
    older_webdataset = CHECKOUT / ".bench" / "peer"
    assert older_webdataset.is_dir(), "`make test` installs this"
    environment = os.environ | {"PYTHONPATH": str(older_webdataset)}
    assert (
        subprocess.check_output([sys.executable, "-c", program, pattern], env=environment, text=True) == "(35, 4) 35\n"
    )


@pytest.mark.parametrize("shuffle", [[], ["--shuffle"]])
def test_workers_and_parts_give_the_same_bytes(cli, words, tmp_path, shuffle):
    cli(*words("one", "-j", 1, *shuffle))
    cli(*words("three", "-j", 3, *shuffle))
    jobs = [Job(command, words("parts", "--part", f"{part}/3", *shuffle)) for part in (0, 1)]
    assert [job.wait() for job in jobs] == [[0], [0]], [job.stderr for job in jobs]
    assert "00000002.tar" in cli(*words("parts", "--merge", *shuffle), fails=2)
    assert "is unfinished" in cli("inspect", tmp_path / "parts", fails=2)
    cli(*words("parts", "--part", "2/3", *shuffle))
    cli(*words("parts", "--merge", *shuffle))
    assert all_bytes(tmp_path / "one") == all_bytes(tmp_path / "three") == all_bytes(tmp_path / "parts")


def test_a_shuffle_is_global_and_follows_its_seed(cli, tmp_path):
    make_pool(tmp_path / "pool", 300, 100, members=lambda n: {"txt": b"x"})
    for seed in (0, 1):
        cli(
            "reshard",
            "-i",
            tmp_path / "pool",
            "-o",
            tmp_path / str(seed),
            "--shard-size",
            60,
            "--shuffle",
            "--seed",
            seed,
        )
    first, other = ([int(key) for key in samples_in(tmp_path / name)] for name in "01")
    assert sorted(first) == list(range(300))
    assert first != other
    assert min(Counter(number // 100 for number in first[:60]).values()) > 10


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(kills=st.lists(st.integers(1, 26), min_size=1, max_size=3))
def test_killed_at_any_file_and_run_again_it_gives_a_clean_runs_bytes(cli, words, tmp_path, kills):
    cli(*words("clean", "--shuffle"))
    shutil.rmtree(tmp_path / "killed", ignore_errors=True)
    for rename in kills:
        job = Job(command, words("killed", "--shuffle", "-j", 1), partial(sabotage.die_at_rename, rename))
        [code] = job.wait()
        assert code in (0, -signal.SIGKILL), job.stderr
        assert (tmp_path / "killed" / "manifest.json").exists() == (code == 0)
    done = {path: path.stat().st_ino for path in sorted((tmp_path / "killed").glob("*.tar"))[:-1]}
    cli(*words("killed", "--shuffle"))
    assert all_bytes(tmp_path / "killed") == all_bytes(tmp_path / "clean")
    assert done == {path: path.stat().st_ino for path in done}, "finished shards should not be written again"


def kill_the_worker_of_shard_two():
    copy = ShardCopier.__call__
    ShardCopier.__call__ = lambda self, n: os.kill(os.getpid(), signal.SIGKILL) if n == 2 else copy(self, n)


def test_a_failed_worker_fails_the_job(words, tmp_path):
    job = Job(command, words("out", "-j", 2), kill_the_worker_of_shard_two)
    assert job.wait() == [1]
    assert "A worker process died" in job.stderr
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_only_the_kept_samples_are_read(cli, words, pool, monkeypatch):
    cli("index", pool)
    sizes, read = [], pool_module.read_ranges
    monkeypatch.setattr(
        pool_module, "read_ranges", lambda p, spans, like: sizes.extend(b - a for a, b in spans) or read(p, spans)
    )
    cli(*words("out", "-j", 1))
    assert 0 < sum(sizes) < 13 / 35 * sum(path.stat().st_size for path in pool.glob("*.tar"))


def test_other_output_is_replaced_only_on_request_and_the_input_never(cli, words, pool, tmp_path):
    assert cli(*words("out", "--dry-run", "--json")) == [
        {"samples": 13, "shards": 4, "missing_uids": 2, "finished": False}
    ]
    assert not (tmp_path / "out").exists()
    assert cli(*words("out", "--json")) == cli(*words("out", "--json"))
    (tmp_path / "out" / "notes.md").write_text("mine")
    assert "--overwrite" in cli(*words("out", "--shard-size", 9), fails=2)
    cli(*words("out", "--shard-size", 9, "--overwrite"))
    assert [len(shard) for shard in read_back(tmp_path / "out")] == [9, 4]
    assert (tmp_path / "out" / "notes.md").exists()
    assert "inside the input" in cli("reshard", "-i", pool, "-o", pool, "--overwrite", fails=2)
    assert "holds the input" in cli("reshard", "-i", pool / "*.tar", "-o", pool, "--overwrite", fails=2)


def test_overwriting_spares_what_is_not_ours_and_waits_for_a_sound_plan(cli, words, pool, tmp_path):
    cli(*words("out"))
    before, nothing = all_bytes(tmp_path / "out"), save_uids(tmp_path / "nothing.npy", [900])
    assert "None of the subset" in cli(*words("out", "--overwrite", "-s", nothing), fails=2)
    assert "only one of" in cli(*words("out", "--overwrite", "--merge"), fails=2)
    assert all_bytes(tmp_path / "out") == before
    for name in ("backup.tar", "manifest.json", "meta.json"):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_text("mine")
        assert "would be lost or mixed in" in cli(*words(name, "--overwrite"), fails=2)
        assert (tmp_path / name / name).read_text() == "mine"


def test_parts_with_other_options_never_share_a_folder(cli, words, tmp_path):
    cli(*words("out", "--part", "0/2", "--shuffle"))
    for flags in (["--part", "1/2"], ["--merge"]):
        assert "begun with other input or options" in cli(*words("out", *flags), fails=2)
    cli(*words("out", "--overwrite"))
    cli(*words("clean"))
    assert all_bytes(tmp_path / "out") == all_bytes(tmp_path / "clean")

    first, second = (OutputFolder(tmp_path / "raced", job, overwrite=False, shared=True) for job in "ab")
    with first.opened(), second.opened(), pytest.raises(InputError, match="other input or options"):
        first.claim()
        second.claim()


def test_choosing_input_shards_and_naming_the_output(cli, tmp_path):
    pool = make_pool(tmp_path / "pool", 40)
    (pool / "00000002.tar").unlink()
    names = ["--output-shard-format", "part-{:03d}.tar", "--output-shard-stats-format", "part-{:03d}.json"]
    cli("reshard", "-i", pool, "-o", tmp_path / "a", "--first-shard", 1, "--write-shard-table", *names)
    assert list(map(int, samples_in(tmp_path / "a"))) == [*range(10, 20), *range(30, 40)]
    assert (tmp_path / "a" / "part-000.json").exists()
    assert len(json.loads((pool / "sizes.json").read_text())) == 2
    assert "00000002.tar is missing" in cli("reshard", "-i", pool, "-o", tmp_path / "b", "-n", 3, fails=2)
    cli("reshard", "-i", pool, "-o", tmp_path / "b", "-n", 3, "--allow-damaged-shards")
    assert len(samples_in(tmp_path / "b")) == 20
    assert rejected(tmp_path / "b")[0]["kind"] == "damaged shard"
    cli("reshard", "-i", pool, "-o", tmp_path / "d", "-n", 1, "--write-shard-table")
    assert len(json.loads((pool / "sizes.json").read_text())) == 3
    nothing = save_uids(tmp_path / "nothing.npy", [900])
    assert "None of the subset's uids" in cli("reshard", "-i", pool, "-o", tmp_path / "c", "-s", nothing, fails=2)
    for number in range(4):
        (pool / f"{number:08}_stats.json").write_text('{"successes": 10}')
    assert "00000002.tar is missing: 10 of its 10" in cli("reshard", "-i", pool, "-o", tmp_path / "c", fails=2)


@pytest.fixture
def faces(tmp_path):
    """Samples 0 and 2 have a face, 1 has none, and 3 has no row."""
    make_pool(tmp_path / "pool", 4, members=lambda n: pool_members(n) | {"jpg": encode(Image.fromarray(NOISE), "JPEG")})
    table = pyarrow.table({"uid": [uid(2), uid(0), uid(1)], "face_bboxes": [FACE, FACE, []]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    group = {"parquet": str(tmp_path / "a.parquet"), "shards": ["/old/place/00000000.tar"]}
    (tmp_path / "map.json").write_text(json.dumps({"a": group}))
    return ["reshard", "-i", tmp_path / "pool", "-o", tmp_path / "out", "--blur-metadata-map", tmp_path / "map.json"]


def test_faces_are_blurred_and_unknown_boxes_never_pass(cli, faces, tmp_path):
    error = cli(*faces, "--apply-blur", fails=2)
    assert uid(3) in error
    assert "--drop-missing-boxes" in error
    assert not list(tmp_path.glob("out/*.tar"))
    cli(*faces, "--apply-blur", "--drop-missing-boxes", "--reencode-webp-quality", "95")
    first, second, _ = samples_in(tmp_path / "out").values()
    original = samples_in(tmp_path / "pool")["000000000001"]
    assert second == original
    assert list(first) == ["webp", "txt", "json"]
    face = np.s_[18:26, 24:34]
    expected = blur_boxes(decode_image(original["jpg"], 0), np.array(FACE))[face]
    assert np.abs(np.array(Image.open(io.BytesIO(first["webp"])), int)[face] - expected).mean() < 3
    assert [problem["kind"] for problem in rejected(tmp_path / "out")] == ["no face boxes"]
    assert json.loads((tmp_path / "out" / "meta.json").read_text())["blur_count"] == 2
    os.utime(tmp_path / "a.parquet")  # as if its boxes had been corrected
    assert "--overwrite" in cli(
        *faces, "--apply-blur", "--drop-missing-boxes", "--reencode-webp-quality", "95", fails=2
    )


def test_injected_boxes_serve_a_later_blur(cli, faces, tmp_path):
    cli(*faces, "--inject-blur-metadata", "--drop-missing-boxes")
    samples = samples_in(tmp_path / "out").values()
    assert [json.loads(sample["json"])["face_bboxes"] for sample in samples] == [FACE, [], FACE]
    cli("reshard", "-i", tmp_path / "out", "-o", tmp_path / "blurred", "--apply-blur")
    assert ["webp" in sample for sample in samples_in(tmp_path / "blurred").values()] == [True, False, True]
    assert "has no face_bboxes" in cli(
        "reshard", "-i", tmp_path / "pool", "-o", tmp_path / "x", "--apply-blur", fails=2
    )


@pytest.mark.parametrize(("flags", "name"), [(["--resize", 20], "jpg"), (["--resize", 20, "--reencode", "png"], "png")])
def test_resizing_lists_what_does_not_decode(cli, tmp_path, flags, name):
    make_pool(tmp_path / "pool", 3, members=lambda n: pool_members(n) | ({"jpg": b"<html>"} if n == 1 else {}))
    cli("reshard", "-i", tmp_path / "pool", "-o", tmp_path / "out", *flags)
    assert [max(Image.open(io.BytesIO(s[name])).size) for s in samples_in(tmp_path / "out").values()] == [20, 20]
    assert rejected(tmp_path / "out")[0]["where"].startswith("000000000001 in")


def step_samples(cli, folder, steps):
    return list(itertools.chain.from_iterable(cli("samples", folder, "--step", step, "--json") for step in steps))


def test_training_on_a_subset_equals_training_on_its_copy(cli, words, runs, pool, tmp_path):
    cli(*words("copy"))
    runs.train("copy", train_data=tmp_path / "copy", global_batch_size=13, max_steps=3)
    options = {"train_data": pool, "subset": tmp_path / "subset.npy", "global_batch_size": 13, "max_steps": 3}
    job = runs.finish("direct", ranks=2, workers=1, **options)
    assert runs.series("direct") == pytest.approx(runs.series("copy"), rel=1e-5)
    assert sorted(int(row["key"]) for row in step_samples(cli, runs.output_dir / "direct", [2])) == WANTED[:13]
    assert "2 uid(s) of" in job.stderr
    save_uids(tmp_path / "subset.npy", range(13))
    assert "other content" in cli(*runs.words("direct", **options), fails=2)


def test_blurring_while_loading_equals_blurring_first(cli, runs, tmp_path):
    make_pool(tmp_path / "pool", 12, members=lambda n: pool_members(n, {"face_bboxes": FACE * (n % 2)}))
    cli("reshard", "-i", tmp_path / "pool", "-o", tmp_path / "copy", "--apply-blur", "--reencode", "png")
    runs.train("copy", train_data=tmp_path / "copy")
    runs.train("direct", train_data=tmp_path / "pool", blur_field="face_bboxes")
    runs.train("sharp", train_data=tmp_path / "pool")
    assert runs.series("direct") == runs.series("copy") != runs.series("sharp")
    assert "has no faces" in cli(*runs.words("wrong", train_data=tmp_path / "pool", blur_field="faces"), fails=2)
