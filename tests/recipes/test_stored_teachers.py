"""`embed --views` and `--teacher-embeddings`, against a live teacher and a dense formula."""

import os
import shutil
import signal
from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
import yaml
from open_clip.loss import ClipLoss
from PIL import Image

import clipmill
from clipmill.checkpoint.discovery import ALONE
from clipmill.data.loader import read_rows
from clipmill.embeddings import views, writer
from clipmill.losses import by_rows
from tests.support.gradients import Reference, assembled, assert_same_gradients, engine_gradients
from tests.support.pools import all_bytes, img2dataset_pool, make_pool, pool_members, save_uids, uid
from tests.support.processes import Job, on_ranks
from tests.support.runs import command, flip_a_bit
from tests.support.samples import TINY_TEXT, TINY_VIT, caption, pair, pair_shards, tiny_model

STORED = Path(__file__).parents[1] / "stored"
VIEWS = {"views": 3, "aug_cfg": {"scale": (0.3, 1.0), "color_jitter": (0.4, 0.4, 0.4, 0.1), "color_jitter_prob": 0.5}}
READING = {"caption_per_line": True, "max_damaged_fraction": 0.5}


def members(number):
    """Two captions each. The store has rows that training lacks, and training has samples that the store lacks."""
    whole = pool_members(number) | {"txt": f"{caption(number)}\n{caption(number + 100)}".encode()}
    if number == 3:
        del whole["txt"]
    return whole | ({"jpg": b"<html>"} if number % 7 == 5 else {})


def make_teacher(folder, size, width, scale):
    name = tiny_model(folder, TINY_VIT | {"image_size": size}, TINY_TEXT | {"context_length": 9}, embed_dim=width)
    torch.manual_seed(size)
    model = open_clip.create_model(name, load_weights=False, init_logit_scale=scale)
    torch.save(model.state_dict(), folder / "open_clip_pytorch_model.bin")
    return name


def use_small_parts():
    writer._SMALLEST_PART = 16


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Shards with uids, and shards without."""
    folder = tmp_path_factory.mktemp("pool")
    return f"{img2dataset_pool(folder / 'a', 40, members=members)}::{pair_shards(folder / 'b', 12, first=200)}"


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    return [make_teacher(tmp_path_factory.mktemp("teacher"), *facts) for facts in ((24, 6, 3.5), (12, 10, 2.0))]


@pytest.fixture(scope="module")
def stores(tmp_path_factory, teachers, pool):
    """In several parts, with indexes that were sorted in several piles. The second is in float16."""
    folders = [tmp_path_factory.mktemp("store") for _ in teachers]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_SMALLEST_PART", 16)
        patch.setattr(views, "_ENTRIES_IN_MEMORY", 16)
        for teacher, folder, dtype in zip(teachers, folders, ("float32", "float16"), strict=True):
            clipmill.embed(teacher, pool, folder, store_dtype=dtype, workers=0, batch_size=7, **VIEWS, **READING)
    return folders


@pytest.fixture
def options(runs, pool):
    runs.options |= {"train_data": pool, "max_steps": 4, **READING}
    return runs.options


def live_gradients(options, teacher):
    return engine_gradients([options | {"distill_model": teacher, **VIEWS}])[0]


@pytest.mark.parametrize("case", ["indexed", "lanes", "subset", "held out", "sigmoid", "cached features"])
def test_a_stored_teacher_gives_the_live_teachers_gradients(case, options, teachers, stores, pool, tmp_path):
    chosen = f"{save_uids(tmp_path / 'chosen.npy', [4, 4, *range(9, 40, 2)])}::"
    options |= {
        "indexed": {"accum_freq": 3, "train_data_upsampling_factors": "1::3"},
        "lanes": {"stream": True, "lanes": 2},
        "subset": {"subset": chosen, "train_data": pool},
        "held out": {"val_fraction": 0.3},
        "sigmoid": {"siglip": True, "accum_freq": 2, "distill_loss_weights": (0.25, 2), "distill_logit_scale": 50},
        "cached features": {"lock_image": True, "cache_features": True, "feature_cache": tmp_path / "cache"},
    }[case]
    [stored] = engine_gradients([options | {"teacher_embeddings": stores[0]}])
    assert_same_gradients(stored, live_gradients(options, teachers[0]), tolerance=5e-5)


@pytest.mark.slow
def test_two_ranks_give_them_too_and_float16_only_rounds(options, teachers, stores):
    lanes = {"stream": True, "lanes": 4}
    cases = [options | {"teacher_embeddings": stores[0]}, options | lanes | {"teacher_embeddings": stores[1]}]
    first, second = on_ranks(2, engine_gradients, [each | {"accum_freq": 2} for each in cases])[1]
    assert_same_gradients(first, live_gradients(options, teachers[0]), tolerance=5e-5)
    assert_same_gradients(second, live_gradients(options | lanes, teachers[1]), tolerance=3e-3)


def test_several_teachers_give_the_mean_of_their_softmaxes(options, teachers, stores, monkeypatch):
    targets = []
    for name in teachers:
        _, _, loader = assembled(options | VIEWS | {"model": name}, ALONE)
        rows = [row for row, _ in read_rows(loader.source, loader.sampler, 0, range(12), loader.transform.sample)]
        teacher, _, normalize = open_clip.create_model_and_transforms(name)
        pictures = torch.stack([normalize(Image.fromarray(crop.numpy())) for crop, _, _ in rows])
        with torch.no_grad():
            images, texts, scale = teacher(pictures, open_clip.get_tokenizer(name)([text for _, text, _ in rows]))
        targets.append(scale * images @ texts.T)
    student = Reference(options | VIEWS)
    images, texts, scale = student.outputs(0)
    logits = scale * images @ texts.T
    by_image = F.cross_entropy(logits, sum(each.softmax(1) for each in targets) / 2)
    by_text = F.cross_entropy(logits.T, sum(each.T.softmax(1) for each in targets) / 2)
    loss = 0.3 * ClipLoss()(images, texts, scale) + 0.7 * (by_image + by_text) / 2
    loss.backward()
    expected = loss.item(), {name: parameter.grad for name, parameter in student.model.named_parameters()}
    monkeypatch.setattr(by_rows, "_LOGITS_AT_ONCE", 60)
    [ours] = engine_gradients([options | {"teacher_embeddings": stores, "distill_loss_weights": (0.3, 0.7)}])
    assert_same_gradients(ours, expected, tolerance=2e-3)


def test_samples_that_share_a_uid_get_their_own_rows(options, teachers, tmp_path):
    def alike(number):
        return pool_members(number % 2) | {"txt": caption(number).encode()}

    options["train_data"] = data = make_pool(tmp_path / "data", 12, members=alike)
    clipmill.embed(teachers[0], data, tmp_path / "store", workers=0, **VIEWS)
    [stored] = engine_gradients([options | {"teacher_embeddings": tmp_path / "store"}])
    assert_same_gradients(stored, live_gradients(options, teachers[0]), tolerance=5e-5)


def test_views_draw_from_a_caption_table_as_training_does(options, teachers, pool, tmp_path):
    (tmp_path / "new.csv").write_text("uid,caption\n" + "".join(f"{uid(n)},{caption(n + 300)}\n" for n in range(40)))
    data, joined = pool.split("::")[0], {"caption_table": tmp_path / "new.csv", "caption_table_prob": 0.5}
    clipmill.embed(teachers[0], data, tmp_path / "store", workers=0, **VIEWS, **READING, **joined)
    options |= {"train_data": data, **joined}
    [stored] = engine_gradients([options | {"teacher_embeddings": tmp_path / "store"}])
    assert_same_gradients(stored, live_gradients(options, teachers[0]), tolerance=5e-5)


def test_a_resharded_subset_finds_its_rows(options, teachers, stores, pool, tmp_path, cli):
    chosen, options["train_data"] = save_uids(tmp_path / "chosen.npy", range(6, 40, 2)), tmp_path / "resharded"
    cli("reshard", "-i", pool.split("::")[0], "-o", options["train_data"], "-s", chosen, "--shuffle", "-j", 1)
    [stored] = engine_gradients([options | {"teacher_embeddings": stores[0], "views": 2}])
    [live] = engine_gradients([options | VIEWS | {"distill_model": teachers[0], "views": 2}])
    assert_same_gradients(stored, live, tolerance=5e-5)


@pytest.mark.slow
def test_a_run_resumes_with_a_moved_store_in_a_bucket_but_not_with_another(runs, options, stores, bucket, tmp_path):
    options |= {"stream": True, "lanes": 2}
    runs.train("whole", teacher_embeddings=stores[0])
    assert yaml.safe_load((runs.output_dir / "whole/config.yaml").read_text())["views"] == 3
    runs.train(teacher_embeddings=stores[0], stop_after_step=2)
    for other in ({"teacher_embeddings": stores[1]}, {"teacher_embeddings": stores}, VIEWS):
        with pytest.raises(clipmill.InputError, match="--teacher-embeddings had other contents"):
            runs.train(**other)
    runs.train(teacher_embeddings=bucket.upload(stores[0], "store"), workers=2, shard_cache=tmp_path / "cache")
    runs.assert_same_bits("whole", "run")


def test_samples_takes_a_store_that_has_moved(runs, options, stores, tmp_path, cli):
    runs.train(teacher_embeddings=shutil.copytree(stores[0], tmp_path / "store"), stop_after_step=1)
    words = ["samples", runs.output_dir / "run", "--step", 1, "--json"]
    before = cli(*words)
    assert cli(*words, "--teacher-embeddings", (tmp_path / "store").rename(tmp_path / "moved")) == before != []


def test_what_the_teacher_did_not_see_is_refused(runs, options, teachers, stores, tmp_path, cli):
    def refusal(store=stores[0], **changes):
        return cli(*runs.words(teacher_embeddings=store, **changes), fails=2)

    assert "more than the 3" in refusal(views=4)
    assert "--aug-cfg scale=(0.3, 1.0), and this run has scale=(0.5, 1.0)" in refusal(aug_cfg="scale=(0.5,1)")
    assert "--aug-ramp-start changes the crops" in refusal(aug_ramp_start=1)
    assert "--scaled-decoding changes the crops" in refusal(scaled_decoding=True)
    assert "without --blur-field" in refusal(blur_field="faces")
    assert "not both" in refusal(distill_model=teachers[0])
    assert "saw another caption" in refusal(caption_per_line=None, dry_run=True)
    other = make_pool(tmp_path / "other", 12, members=lambda n: pool_members(n) | {"jpg": pair(n + 1)[1]["jpg"]})
    assert "has no embeddings of" in refusal(train_data=other, dry_run=True)
    assert "has no training views" in refusal(other)
    assert "without --views" in cli("embed", "x", "--data", other, "-o", tmp_path, "--aug-cfg=scale=(1,1)", fails=2)


def test_damage_to_a_store_stops_the_run_and_embed_mends_it(runs, options, teachers, stores, pool, tmp_path):
    store = shutil.copytree(stores[0], tmp_path / "store")
    rows = store / "_views/00000001.rows"
    size = views.StoredViews.described_in(str(store)).row_type.itemsize
    contents = rows.read_bytes()
    rows.write_bytes(b"".join(flip_a_bit(contents[start : start + size]) for start in range(0, len(contents), size)))
    with pytest.raises(clipmill.InputError, match=r"00000001\.rows is damaged"):
        runs.train(teacher_embeddings=store)
    rows.unlink()
    with pytest.raises(clipmill.InputError, match="lacks files"):
        runs.train(teacher_embeddings=store)
    clipmill.embed(teachers[0], pool, store, workers=0, batch_size=7, **VIEWS, **READING)
    assert all_bytes(store / "_views") == all_bytes(stores[0] / "_views")


def die_in_the_second_part():
    from clipmill.evaluation.view_columns import ViewColumns

    compute = ViewColumns.compute

    def dying(self, batch, rows):
        if rows[0]["record"] > 20:
            os.kill(os.getpid(), signal.SIGKILL)
        return compute(self, batch, rows)

    use_small_parts()
    ViewColumns.compute = dying


@pytest.mark.slow
def test_the_views_are_the_same_on_three_ranks_after_a_kill_and_in_a_bucket(teachers, stores, pool, bucket, tmp_path):
    flags = ["--views=3", "--caption-per-line", "--max-damaged-fraction=0.5", "--batch-size=7", "--workers=0"]
    flags += ["--aug-cfg", *(f"{key}={value}" for key, value in VIEWS["aug_cfg"].items())]
    words = ["embed", teachers[0], "--data", pool, *flags, "-o"]
    assert Job(command, [*words, tmp_path / "killed"], die_in_the_second_part).wait() == [-signal.SIGKILL]
    for folder, ranks in ((tmp_path / "killed", 3), (f"{bucket.url}/store", 1)):
        job = Job(command, [*words, folder], use_small_parts, ranks=ranks)
        assert not any(job.wait()), job.stderr
    assert all_bytes(tmp_path / "killed/_views") == all_bytes(stores[0] / "_views")
    assert all_bytes(bucket.download("store/_views", tmp_path / "copy")) == all_bytes(stores[0] / "_views")


def test_stored_views_of_version_1_still_give_their_teachers_gradients(runs, tmp_path):
    root = shutil.copytree(STORED / "version-1", tmp_path / "copy", symlinks=True)
    options = runs.options | {"train_data": f"{root}/shards/a::{root}/shards/b", "global_batch_size": 6}
    live = {"distill_model": f"local-dir:{root}/model", "distill_pretrained": root / "run/checkpoints/step_3.pt"}
    live |= {"views": 2, "aug_cfg": {"scale": (0.5, 1.0)}}
    gradients = engine_gradients([options | {"teacher_embeddings": STORED / "views-1"}, options | live])
    assert_same_gradients(*gradients, tolerance=1e-4)
