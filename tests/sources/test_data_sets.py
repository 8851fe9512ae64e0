"""Hugging Face's data sets, and folders with splits or nested classes."""

import io
import json
import os
import sys
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.sources.arrow_tables import arrow_rows
from clipmill.sources.autodetect import open_file_list
from clipmill.sources.captioned_images import open_captioned
from clipmill.sources.captions import Captions
from clipmill.sources.labelled_images import open_labelled
from clipmill.sources.mixture import open_parts
from clipmill.sources.records import Alone
from tests.support.samples import encode, picture, write_tar

CLASS_LABEL = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["cat", "dog", "cable_car"]}}}}
FILES = {"train-00000-of-00002": [0, 1], "train-00001-of-00002": [2], "test-00000-of-00001": [3, 4]}


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return str(root)


def texts(source):
    return [record.members["txt"].decode() for record in source.read(range(len(source)))]


def listed(name, **options):
    return open_file_list(str(name), TrainConfig(**options))


@pytest.fixture
def data_set(tmp_path):
    write(tmp_path / "set", {"README.md": b"# A data set", "data/.keep": b""})
    for name, numbers in FILES.items():
        rows = [
            {"image": {"bytes": encode(picture(n)), "path": None}, "text": f"t{n}", "label": n % 3} for n in numbers
        ]
        table = pyarrow.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(CLASS_LABEL)})
        pyarrow.parquet.write_table(table, tmp_path / "set" / "data" / f"{name}.parquet", row_group_size=1)
    return tmp_path / "set"


@pytest.mark.parametrize("part", ["", "/data", "/data/train-*.parquet", "/data/train-{00000..00001}-of-00002.parquet"])
def test_parquet_files_as_a_folder_or_a_pattern_on_disk_or_in_a_bucket(data_set, bucket, part):
    bucket.upload(data_set, "set")
    for root in (data_set, f"{bucket.url}/set"):
        listing = listed(f"{root}{part}")
        assert texts(listing) == ["t0", "t1", "t2"]
        assert listing.read([2])[0].image == encode(picture(2))


def test_evaluation_takes_the_held_out_split_and_the_names_of_classes(data_set):
    run = TrainConfig(train_data=str(data_set), split="train")
    assert texts(open_captioned(str(data_set), run, Alone()).source) == ["t3", "t4"]
    for config in (TrainConfig(split="train"), run.model_copy(update={"val_split": ("train",)})):
        assert open_labelled(str(data_set), config, Alone()).source.labels() == ["cat", "dog", "cable car"]
    assert open_labelled(f"{data_set}/data/test-*", run, Alone()).class_names == ["cat", "dog"]
    assert open_labelled(str(data_set), run, Alone(), assumed_names=["x"]).class_names == ["0", "1"]
    assert texts(listed(data_set, caption_template="a {c}", split="test")) == ["a cat", "a dog"]
    with pytest.raises(InputError, match=r"no table at .*train-00002"):
        listed(f"{data_set}/data/train-{{00000..00002}}-of-00002.parquet")


def test_a_large_row_group_is_never_in_memory(tmp_path):
    images = pyarrow.array([os.urandom(100_000) for _ in range(600)])
    pyarrow.parquet.write_table(pyarrow.table({"image": images}), tmp_path / "t.parquet", write_batch_size=8)
    before, most = pyarrow.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        for _ in arrow_rows(tmp_path / "t.parquet"):
            most = max(most, pyarrow.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert 0 < most < images.nbytes / 2


def test_a_root_with_metadata_in_each_split(tmp_path, logged):
    for split in ("train", "test"):
        row = json.dumps({"file_name": "1.png", "text": f"of {split}"}).encode()
        write(tmp_path, {f"{split}/1.png": split.encode(), f"{split}/metadata.jsonl": row})
    assert texts(listed(tmp_path)) == ["of train"]
    assert "read for its train split, without test" in logged[-1]
    assert [record.image for record in listed(tmp_path, split="train,test").read([0, 1])] == [b"test", b"train"]


def test_splits_of_a_folder_of_pictures(tmp_path, logged):
    names = [f"{split}/{name}/1" for split in ("train", "val") for name in ("cat", "dog")]
    write(tmp_path, {f"{name}.{extension}": name.encode() for name in names for extension in ("png", "txt")})
    assert texts(listed(tmp_path)) == names
    assert "All splits" in logged[-1]
    assert texts(listed(tmp_path, split="train")) == names[:2]
    assert not listed(tmp_path, split="train").problems
    assert open_labelled(str(tmp_path), TrainConfig(split="val"), Alone()).source.labels() == ["cat", "dog"]


@pytest.mark.parametrize(
    ("folders", "options", "classes", "warns"),
    [
        (["a/arch", "a/attic", "b/barn", "b/bazaar/indoor"], {}, ["arch", "attic", "barn", "bazaar indoor"], False),
        (["cat/images", "dog/images"], {}, ["cat", "dog"], False),
        (["cat/persian", "dog/beagle", "dog/pug"], {}, ["cat", "dog"], True),
        (["cat/persian", "dog/beagle", "dog/pug"], {"leaf_classes": True}, ["beagle", "persian", "pug"], False),
    ],
)
def test_nested_class_folders(tmp_path, logged, folders, options, classes, warns):
    root = write(tmp_path, {f"{folder}/1.jpg": b"x" for folder in folders})
    assert open_labelled(root, TrainConfig(**options), Alone()).class_names == classes
    assert any("--leaf-classes" in message for message in logged) == warns


def test_a_picture_that_cannot_be_read_is_lost_unless_it_has_a_copy(tmp_path, monkeypatch):
    root = write(tmp_path, dict.fromkeys(["a/1.png", "a/1.heic", "a/1.CR2", "a/2.jp2", "b/3.HEIC", "b/4.png"], b"x"))
    assert len(open_labelled(root, TrainConfig(), Alone()).source) == 4
    write(tmp_path, {"b/5.NEF": b"x"})
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"(?s)2 of 5 samples.*cannot read \.nef.*\[heic\] extra"):
        open_labelled(root, TrainConfig(), Alone())


def test_among_captioned_pictures_an_unreadable_one_is_lost_only_if_it_has_a_caption(tmp_path):
    config = TrainConfig(train_data=write(tmp_path, dict.fromkeys(["1.png", "1.txt", "logo.svg"], b"x")))
    assert len(open_parts(config, Alone()).sources[0]) == 1
    write(tmp_path, {"logo.txt": b"a logo"})
    with pytest.raises(InputError, match=r"cannot read \.svg"):
        open_parts(config, Alone())


@pytest.mark.parametrize("packed", [False, True])
def test_the_text_member_is_a_key_and_a_key_that_no_sample_has_is_refused(tmp_path, packed):
    files = {"1.png": encode(picture(1)), "1.txt": b"own", "1.json": b"""{"syn": "['made', 'up']"}"""}
    data = str(write_tar(tmp_path / "0.tar", files.items())) if packed else write(tmp_path, files)
    config = TrainConfig(train_data=data, json_text_key="txt;syn", json_text_key_probs=[1, 1], workers=0)
    [record] = open_parts(config, Alone()).sources[0].read([0])
    assert {Captions.from_options(config).choose(record, seed) for seed in range(40)} == {"own", "made", "up"}
    with pytest.raises(InputError, match=r"has 'sin', which --json-text-key names\. The fields are .*syn"):
        open_parts(config.model_copy(update={"json_text_key": "txt;sin"}), Alone())


def test_inspect_notes_12_bit_values_in_16_bits(cli, tmp_path):
    for name, values in {"dim": np.uint16(4095), "full": np.uint16(65535), "night": np.uint8(9)}.items():
        Image.fromarray(np.full((8, 8), values)).save(encoded := io.BytesIO(), "PNG")
        write(tmp_path, {f"{name}.png": encoded.getvalue(), f"{name}.txt": b"a scan"})
    [report] = cli("inspect", tmp_path, "--json", "--strict", "-j", 0)
    [note] = report["notes"]
    assert note.startswith("1 16-bit image(s), such as dim, look almost black")
