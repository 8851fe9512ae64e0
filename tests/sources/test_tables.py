import csv
import datetime
import io
import json
import unicodedata

import numpy
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.sources.autodetect import open_file_list

CLEAN = [("pics/a.png", "NA"), ("pics/b.png", "007"), ("pics/é.png", 'a café, "open"\nlate')]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    (folder / "pics").mkdir()
    for name, _ in CLEAN:
        (folder / name).write_text(name)  # listing decodes nothing, so each picture can hold its own name
    return folder


def listed(root, content, name="t.csv", **options):
    if content is not None:
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_file_list(str(root / name), TrainConfig(**options))


def pairs(*arguments, **options):
    listing = listed(*arguments, **options)
    assert not listing.problems
    return [(record.image.decode(), record.members["txt"].decode()) for record in listing.read(range(len(listing)))]


def as_csv(rows, header=("filepath", "title"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


@given(
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    header=st.sampled_from([("filepath", "title"), ("Image Path", " CAPTION"), ("image", "text")]),
    above=st.sampled_from(["", "My pictures, by title\n\n", "sep=;\n", ",,\n"]),
    below=st.sampled_from(["", "\n\n", " \n"]),
)
def test_a_table_as_people_save_it(root, separator, line_end, encoding, header, above, below):
    text = as_csv([CLEAN[0], ("", ""), *CLEAN[1:]], header, delimiter=separator, lineterminator="\n")
    assert pairs(root, (above + text + below).replace("\n", line_end).encode(encoding)) == CLEAN


@given(
    st.lists(st.text('ab ,;\t"\n\\ü猫', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",\t"),
    st.booleans(),
)
def test_any_caption_that_the_csv_module_writes(root, captions, separator, caption_first):
    order = -1 if caption_first else 1
    text = as_csv(
        [("pics/a.png", caption)[::order] for caption in captions], ("image", "caption")[::order], delimiter=separator
    )
    assert pairs(root, text) == [("pics/a.png", caption.strip()) for caption in captions]


def test_quotes_and_commas_typed_by_hand_swallow_no_row(root):
    captions = ['"Hello', 'a 12"', '"Jaws" poster', "a dog, running", '"never closed']
    text = "image,caption\n" + "".join(f"pics/a.png,{caption}\n" for caption in captions) + "image,caption\n"
    assert [caption for _, caption in pairs(root, text)] == captions
    assert pairs(root, 'image , caption\npics/a.png , "one, two" \n') == [("pics/a.png", "one, two")]
    assert pairs(root, "pics/a.png\tno header\n", "t.tsv") == [("pics/a.png", "no header")]


def test_valid_csv_is_taken_at_its_word(root, logged):
    caption = "A poster.\nSource: scan.jpg, page 2"
    assert pairs(root, as_csv([("pics/a.png", caption), CLEAN[1]])) == [("pics/a.png", caption), CLEAN[1]]
    assert pairs(root, as_csv([("pics/a.png", caption)]) + 'pics/a.png,"Jaws" poster')[0] == ("pics/a.png", caption)
    assert not logged
    assert pairs(root, 'image,text\npics/a.png,"Hi\npics/b.png,a 12"\n') == [("pics/a.png", "Hi\npics/b.png,a 12")]
    assert "look like rows" in logged[0]
    assert "line 2" in logged[0]


@given(
    st.lists(st.text("ab ,'\"\\[]ü", min_size=1).map(str.strip).filter(str.isprintable), min_size=2, max_size=3),
    st.sampled_from([repr, json.dumps, lambda texts: str(numpy.array(texts))]),
)
def test_a_list_that_was_saved_as_text(root, captions, spell):
    captions = [f"x{caption}" for caption in captions]
    rows = {"t.csv": as_csv([("pics/a.png", spell(captions))])}
    rows["t.json"] = json.dumps([{"image": "pics/a.png", "text": spell(captions)}])
    for name, text in rows.items():
        assert json.loads(listed(root, text, name).read([0])[0].members["json"])["captions"] == captions


def test_brackets_that_are_no_list_stay(root):
    rows = [("pics/a.png", text) for text in ("[OC] a cat [4k]", "[1, 2]", "['Tis the season]", '["Jaws" poster]')]
    assert pairs(root, as_csv(rows)) == rows


def test_surplus_cells_are_a_captions_only_where_that_is_certain(root):
    assert pairs(root, "image,text,\npics/a.png,a cat,check this\n") == [("pics/a.png", "a cat")]
    assert pairs(root, 'image,text\npics/a.png,a 12" record, black,\n') == [("pics/a.png", 'a 12" record, black')]
    assert len(pairs(root, "image,text,id\npics/a.png,one,1,\npics/a.png,two,2,\n")) == 2
    [problem] = listed(root, "image,text,id\npics/a.png,one,1\npics/a.png,red, white and blue,\n").problems
    assert "4 cells" in problem.reason


def test_a_namesake_in_the_working_directory_does_not_stand_in(root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    (tmp_path / "own.png").write_text("own")
    assert pairs(tmp_path, "image,text\npics/a.png,x\n") == [("pics/a.png", "x")]
    assert len(listed(tmp_path, "image,text\nown.png,x\npics/a.png,y\n").problems) == 1


def test_paths_from_other_machines(root, tmp_path):
    cells = ["pics\\a.png", "C:\\Users\\me\\pics\\B.PNG", unicodedata.normalize("NFD", "./Pics/é.png")]
    text = as_csv(zip(cells, (caption for _, caption in CLEAN), strict=True))
    assert pairs(root, text) == pairs(tmp_path, text, data_root=root) == CLEAN


def test_json_in_its_usual_shapes(root):
    rows = [{"Image": name, "caption": caption} for name, caption in CLEAN]
    lines = "\r\n".join(map(json.dumps, rows))
    shapes = [json.dumps(rows), json.dumps({"version": 1, "data": rows}, indent=1), json.dumps(dict(CLEAN)), lines]
    shapes += [pandas.DataFrame(rows).to_json(), json.dumps(pandas.DataFrame(rows).to_dict("list"))]
    for text in [*shapes, f"\ufeff\n{lines}\n\n"]:
        assert pairs(root, text, "t.json") == pairs(root, text, "t.jsonl") == CLEAN
    assert pairs(root, f"// exported today\n{lines}", "t.jsonl") == CLEAN
    assert len(listed(root, f"Exported today\n{lines}", "t.jsonl")) == 3
    typed = '[ // mine\n{"image": "pics/a.png", "text": "a // b,]",}, // the first\n]'
    assert pairs(root, typed, "t.json") == [("pics/a.png", "a // b,]")]
    assert pairs(root, '{"image": "pics/a.png", "text": 1.50}', "t.jsonl") == [("pics/a.png", "1.50")]


def test_parquet_with_paths_or_with_bytes_and_extra_columns(root):
    names, captions = zip(*CLEAN, strict=True)
    extras = {"score": [0.5, float("nan"), None], "day": [datetime.date(2024, 1, 2)] * 3}
    for images in (names, [{"bytes": name.encode(), "path": None} for name in names]):
        pyarrow.parquet.write_table(pyarrow.table({"image": images, "text": captions, **extras}), root / "t.parquet")
        assert pairs(root, None, "t.parquet") == CLEAN
    fields = [json.loads(record.members["json"]) for record in listed(root, None, "t.parquet").read([0, 1])]
    assert [(each["score"], each["day"]) for each in fields] == [(0.5, "2024-01-02"), (None, "2024-01-02")]


def test_a_coco_file_finds_its_pictures_and_keeps_all_captions(root):
    (root / "annotations").mkdir()
    images = [{"id": 1, "file_name": "a.png", "license": 3}, {"id": 2, "file_name": "b.png"}]
    annotations = [{"image_id": number, "caption": text} for number, text in [(1, "one "), (9, "lost"), (1, "two")]]
    listing = listed(root, json.dumps({"images": images, "annotations": annotations}), "annotations/captions_pics.json")
    [record] = listing.read(range(len(listing)))
    assert json.loads(record.members["json"]) == {
        "source_path": "a.png",
        "id": 1,
        "license": 3,
        "captions": ["one", "two"],
    }
    assert [problem.reason for problem in listing.problems] == [
        "it has no caption",
        "it has captions, but is not among the images",
    ]


def test_rejected_rows_have_their_lines_and_reasons(root):
    rows = [
        'pics/a.png,"two\nlines",1',
        "pics/x.png,gone,2",
        "pics/a.png,,3",
        "http://example.org/a.png,far,4",
        "pics/a.png,a,b,5",
    ]
    listing = listed(root, "\n".join(["image,caption,id", *rows, "pics/a.png,é é,6\n"]).encode() + b"pics/a.png,\xe9,7")
    assert len(listing) == 2
    assert json.loads(listing.read([0])[0].members["json"])["id"] == "1"
    expected = [
        "line 4: there is no file",
        "line 5 (pics/a.png): it has no caption",
        "is a URL",
        "line 7: it has 4 cells",
        "line 9: it is not in the enc",
    ]
    assert [text in problem.describe() for text, problem in zip(expected, listing.problems, strict=True)] == [True] * 5


@pytest.mark.parametrize(
    ("content", "expected", "cure"),
    [
        (
            "image;title;caption\npics/a.png;x;NA\n",
            "'title' and 'caption' could each be",
            {"csv_caption_key": "Caption"},
        ),
        (
            "bild;texte\npics/a.png;NA\n",
            "(?s)--csv-caption-key.*'bild', 'texte'",
            {"csv_img_key": "bild", "csv_caption_key": "texte"},
        ),
        ("image,label\npics/a.png,NA\n", "--caption-template", {"caption_template": "{c}"}),
        ("image:text\npics/a.png:NA\n", "found: 'image:text'", {"csv_separator": ":"}),
        ("image,text\npics/a.png,NA\n".encode("cp500"), "--csv-encoding", {"csv_encoding": "cp500"}),
    ],
)
def test_what_is_ambiguous_is_named_and_its_cure_works(root, content, expected, cure):
    with pytest.raises(InputError, match=expected):
        listed(root, content)
    assert pairs(root, content, **cure) == CLEAN[:1]


@pytest.mark.parametrize("name", ["t.csv", "t.json", "t.jsonl", "t.parquet", "t.xlsx"])
@given(content=st.binary(max_size=60) | st.text('[]{}":,1image\n', max_size=40).map(str.encode))
def test_nonsense_gets_a_message(root, name, content):
    with pytest.raises(InputError, match=name):
        listed(root, content, name).check(1)
