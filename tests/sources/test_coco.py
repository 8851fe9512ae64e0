"""COCO's files, and files of classes, as people and programs really write them."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipmill.errors import InputError
from clipmill.recipes.regions.annotations import REGION, add_regions, list_pictures
from clipmill.recipes.regions.class_names import read_embeddings, read_vocabulary
from clipmill.recipes.regions.coco import read_coco
from clipmill.sources.json_items import items_of_lists
from tests.support.regions import THINGS, coco_scenes, edited

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    return coco_scenes(tmp_path_factory.mktemp("coco"), val=0)[0]


def chunks_of(text, size):
    return iter([text[start : start + size] for start in range(0, len(text), size)])


def opened(path, max_fraction=0.05, root=None):
    coco = read_coco(str(path))
    source, kept = list_pictures(str(path), coco, max_fraction, root, "--data-root")
    add_regions(source, kept, coco, max_fraction, needs_labels=True)
    return source


def contents(path, **settings):
    source = opened(path, **settings)
    return [
        (record.image, [(*box.tolist(), int(label)) for box, label, _ in regions])
        for record in source.read(range(len(source)))
        for regions in [np.frombuffer(record.members["annotated regions"], REGION)]
    ]


@given(st.dictionaries(st.text(max_size=3), VALUES, max_size=4), st.integers(1, 50), st.sampled_from([None, 1]))
def test_items_are_jsons_however_the_text_is_cut_into_chunks(document, size, indent):
    text = json.dumps(document, indent=indent)
    lists = {key: value for key, value in json.loads(text, parse_float=str).items() if isinstance(value, list)}
    expected = [(key, item) for key, value in lists.items() for item in value]
    assert list(items_of_lists(chunks_of(text, size), "f")) == expected
    with pytest.raises(InputError, match=r"^f "):
        list(items_of_lists(chunks_of(text[: len(text) * size // 51], size), "f"))


def test_what_annotation_tools_write_beyond_the_standard_is_read():
    text = '{"a": [{"area": NaN, "name": "two\twords"}, -Infinity,],}'
    [(_, first), (_, second)] = items_of_lists(chunks_of(text, 7), "f")
    assert np.isnan(first["area"])
    assert first["name"] == "two\twords"
    assert second == -np.inf


def test_a_syntax_error_is_placed_without_reading_on():
    chunks = chunks_of('{"a": [\n1,\n{"b": oops},' + "2," * 5000 + "3]}", 16)
    with pytest.raises(InputError, match="line 3, at 'oops"):
        list(items_of_lists(chunks, "f"))
    assert len(list(chunks)) > 600


def test_each_picture_gets_its_boxes_in_the_files_order(instances):
    document = json.loads(instances.read_text())
    expected = [
        (
            (instances.parents[1] / "train" / image["file_name"]).read_bytes(),
            [
                (x, y, x + w, y + h, each["category_id"] - 1)
                for each in document["annotations"]
                for x, y, w, h in [each["bbox"]]
                if each["image_id"] == image["id"]
            ],
        )
        for image in document["images"]
    ]
    assert contents(instances) == expected
    assert read_coco(str(instances)).classes[1:] == (tuple(THINGS), (True,) * 6)


def as_lvis(document):
    for image in document["images"]:
        image["coco_url"] = f"http://localhost/train/{image.pop('file_name')}"
    document["categories"][2]["name"] = "cable_car"


def with_text_for_numbers(document):
    for each in document["annotations"]:
        each.update(image_id=str(each["image_id"]), category_id=float(each["category_id"]))
        each["bbox"] = list(map(str, each["bbox"]))
    for each in document["categories"]:
        each["id"] = str(each["id"])


def from_windows(document):
    for image in document["images"]:
        image["file_name"] = f"C:\\Users\\me\\train\\{image['file_name'].upper()}"


def reordered(document):
    document["images"] = document.pop("images")
    document["categories"].reverse()
    document["annotations"].sort(key=lambda each: -each["image_id"])
    for each in document["categories"]:
        each["id"] *= 3
    for each in document["annotations"]:
        each["category_id"] *= 3


@pytest.mark.parametrize("change", [as_lvis, with_text_for_numbers, from_windows, reordered])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_spellings_read_alike(instances, change, encoding):
    document = json.loads(instances.read_text())
    change(document)
    folder = instances.parents[1] / f"{change.__name__}-{encoding}"
    folder.mkdir()
    (path := folder / "instances_train.JSON").write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    assert contents(path) == contents(instances)
    assert read_coco(str(path)).classes.names == tuple(THINGS)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"bbox": [48, 3, 5, 5]}, "its box is outside the image"),
        ({"bbox": [-9, 3, 5, 5]}, "its box is outside the image"),
        ({"bbox": [3, 3, 0, 5]}, "its box is empty"),
        ({"bbox": [3, 3, 5]}, "its `bbox` is not four numbers"),
        ({"bbox": [3, 3, 1e300, "5"]}, "its `bbox` is not four numbers"),
        ({"category_id": 77}, "its `category_id` is not among the categories"),
        ({"image_id": "x"}, "its `image_id` is not among the images"),
    ],
)
def test_a_bad_annotation_is_named_and_left_out_until_there_are_too_many(instances, logged, fault, reason):
    path = edited(instances, lambda document: document["annotations"][1].update(fault), "instances_x.json")
    root = str(instances.parents[1] / "train")
    source = opened(path, root=root)
    assert source.region_count == opened(instances).region_count - 1
    assert [problem.reason for problem in source.problems] == [reason]
    assert f"1 where {reason}, such as annotation 2 (image " in logged[0]
    with pytest.raises(InputError, match=r"(?s)1 of \d+ annotations in .* raise --max-damaged-fraction"):
        opened(path, max_fraction=0.001, root=root)


def test_missing_pictures_and_crossing_boxes_are_reported(instances, tmp_path, logged):
    shutil.copytree(instances.parents[1], tmp_path / "coco")
    (tmp_path / "coco/train/000002.jpg").unlink()
    path = tmp_path / "coco/annotations/instances_train.json"
    edited(path, lambda document: document["annotations"][0].update(bbox=[40, 0, 20, 9]), path.name)
    with pytest.raises(InputError, match=r"image 2: there is no file 000002\.jpg under .*train; --data-root"):
        opened(path)
    whole = contents(instances)
    assert contents(path, max_fraction=0.1)[1:] == whole[2:]
    assert any("1 of" in message and "cross the image's edge" in message for message in logged)
    assert opened(path, 0.1).fingerprint != opened(instances).fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["images"][1].update(id=1), "item 2 of `images` repeats the id 1"),
        (lambda d: d["categories"][1].pop("name"), "category 2 needs a `name`"),
        (lambda d: d.pop("images"), "no list of `images`"),
        (lambda d: d.pop("categories"), "has no `categories`"),
        (lambda d: d.pop("annotations"), "has no `annotations`"),
        (lambda d: [each.update(bbox=[0.1, 0.1, 0.5, 0.5]) for each in d["annotations"]], "in pixels, not as"),
    ],
)
def test_a_file_that_cannot_be_right_is_refused(instances, change, message):
    with pytest.raises(InputError, match=message):
        opened(edited(instances, change), root=str(instances.parents[1] / "train"))


@pytest.mark.parametrize(
    "text",
    [
        '[{"image": "a.jpg"}]',
        '{"image": "a.jpg"}\n{"image": "b.jpg"}',
        '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "a"}]}',
        '{"images": ["a.jpg"]}',
    ],
)
def test_other_json_is_left_to_other_readers(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    assert read_coco(str(tmp_path / "a.json")) is None


@given(st.fixed_dictionaries(dict.fromkeys(("id", "image_id", "bbox", "segments_info", "name", "width"), VALUES)))
def test_any_values_give_a_result_or_an_input_error(instances, fields):
    def change(document):
        for section in document.values():
            section[1].update(fields)

    try:
        source = opened(edited(instances, change), max_fraction=1, root=str(instances.parents[1] / "train"))
    except InputError as error:
        assert "edited.json" in str(error)
    else:
        assert len(source.read(range(len(source)))) == 14


@pytest.mark.parametrize(
    "text",
    [
        "cat,thing\nsky, blue,stuff\n",
        '\ufeffcat ; Thing;;\r\n\r\n"sky, blue";STUFF\r\n',
        "# mine\ncat\t1\nsky,_blue\t0",
        'My classes\nid,Name,is_thing\n10,"sky, blue",FALSE\n9,cat,TRUE\n',
        '[{"name": "cat", "isthing": true}, {"name": "sky, blue", "isthing": 0}]',
        '{"categories": [{"id": 10, "name": "sky, blue", "isthing": 0}, {"id": 9, "name": "cat", "isthing": 1}]}',
    ],
)
def test_class_names_read_alike_in_every_form(tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode("utf-16"))
    assert read_vocabulary(str(tmp_path / "classes.txt"))[1:] == (("cat", "sky, blue"), (True, False))


@given(st.text(alphabet='ab ,;\t"\n[{}]01#') | st.text())
def test_any_text_gives_classes_or_an_input_error(instances, text):
    (path := instances.with_name("names.txt")).write_text(text)
    try:
        _, names, flags = read_vocabulary(str(path))
    except InputError as error:
        assert "names.txt" in str(error)
    else:
        assert all(names)
        assert len(names) == len(flags or names)


@pytest.mark.parametrize("line", ["sky,stuf", "stuff,sky", "2,sky,stuff"])
def test_a_line_that_could_be_misread_is_named(tmp_path, line):
    (tmp_path / "classes.txt").write_text(f"cat,thing\n\n{line}\n")
    with pytest.raises(InputError, match=f"line 3: '{line}' is "):
        read_vocabulary(str(tmp_path / "classes.txt"))


def test_embeddings_get_unit_length_and_anything_else_is_refused(tmp_path):
    path = tmp_path / "classes.npy"
    np.save(path, np.asfortranarray([[3, 4], [0, 2]], np.float16))
    np.testing.assert_allclose(read_embeddings(str(path)), [[0.6, 0.8], [0, 1]])
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match=r"not a \.npy file"):
        read_embeddings(str(path))
    for array, message in [
        ([{}], r"not a \.npy"),
        ([1.0], r"shape \(1,\)"),
        ([[1], [np.nan]], "row 1"),
        ([[0]], "row 0"),
    ]:
        np.save(path, np.array(array))
        with pytest.raises(InputError, match=message):
            read_embeddings(str(path))
