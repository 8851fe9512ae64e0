"""Public annotation layouts, rebuilt with made-up data. Each is read with no flag, unless it leaves a choice."""

import json
import os

import pytest

from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.sources.autodetect import open_file_list
from clipmill.sources.captions import Captions
from clipmill.sources.purpose import is_for_retrieval
from tests.support.samples import caption, encode, picture

BOAT, SAIL, DOG = "A red boat, at sea .", "a sail in the wind", "Two dogs run"


def build(root, pictures, table, content):
    """Listing decodes nothing, so each picture holds its own path."""
    text = content if isinstance(content, str) else json.dumps(content)
    for name, data in {**{name: name for name in pictures}, table: text}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(data, newline="")
    return str(root / table)


def pairs_of(name, **options):
    config = TrainConfig(**options)
    listing = open_file_list(str(name), config)
    assert not listing.problems
    captions = Captions.from_options(config)
    return [(each.image.decode(), text) for each in listing.read(range(len(listing))) for text in captions.all_of(each)]


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def sentences(*texts):
    return [{"tokens": text.split(), "raw": text, "imgid": 0, "sentid": 1} for text in texts]


def turns(*answers):
    question = {"from": "Human ", "value": "<image>\nDescribe the picture."}
    return [turn for answer in answers for turn in (question, {"from": "gpt", "value": answer})]


def chat(picture, answer):
    asked = [{"type": "image", "image": picture}, {"type": "text", "text": "What is in the picture?"}]
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]


THREE = [(0, BOAT), (0, SAIL), (1, DOG)]
TWO = [(0, BOAT), (1, DOG)]
# The pictures, the table's name and content, and each (picture's place, caption).
CAPTIONED = {
    "Karpathy's Flickr30k": (
        ["flickr30k-images/a.jpg", "flickr30k-images/b.jpg"],
        "dataset_flickr30k.json",
        {
            "images": [
                {"sentids": [0, 1], "filename": "a.jpg", "split": "train", "sentences": sentences(BOAT, SAIL)},
                {"sentids": [2], "filename": "b.jpg", "split": "train", "sentences": sentences(DOG)},
            ],
            "dataset": "flickr30k",
        },
        THREE,
    ),
    "Karpathy's COCO": (
        ["val2014/a.jpg", "train2014/b.jpg"],
        "annotations/dataset_coco.json",
        {
            "images": [
                {"filepath": "val2014", "filename": "a.jpg", "cocoid": 9, "sentences": sentences(BOAT, SAIL)},
                {"filepath": "train2014", "filename": "b.jpg", "cocoid": 8, "sentences": sentences(DOG)},
            ]
        },
        THREE,
    ),
    "LLaVA": (
        ["images/00/1.jpg", "images/00/2.jpg"],
        "chat.json",
        [
            {"id": "1", "image": "00/1.jpg", "conversations": turns(BOAT, SAIL)},
            {"id": "2", "image": "00/2.jpg", "conversations": turns(DOG)},
        ],
        THREE,
    ),
    "a list of pictures beside messages": (
        ["demo/1.jpg", "demo/2.jpg"],
        "demo.json",
        [
            {
                "messages": [{"role": "user", "content": "Who is it?"}, {"role": "assistant", "content": DOG}],
                "images": ["demo/1.jpg", "demo/2.jpg"],
            }
        ],
        [(0, DOG), (1, DOG)],
    ),
    "pictures inside messages": (
        ["a.jpg", "b.jpg"],
        "chat.jsonl",
        lines({"messages": chat("a.jpg", BOAT)}, {"messages": chat("b.jpg", DOG)}),
        TWO,
    ),
    "a caption beside each nested picture": (
        ["a.jpg", "b.jpg"],
        "t.json",
        [{"sku": "x", "views": [{"path": "a.jpg", "caption": BOAT}, {"path": "b.jpg", "caption": DOG}]}],
        TWO,
    ),
    "row numbers beside ids": (["1.jpg", "0.jpg"], "t.tsv", f"\tsku\ttext\n0\t1\t{BOAT}\n1\t0\t{DOG}\n", TWO),
    "Flickr8k": (
        ["Flicker8k_Dataset/a.jpg", "Flicker8k_Dataset/b.jpg"],
        "Flickr8k_text/Flickr8k.token.txt",
        f"a.jpg#0\t{BOAT}\na.jpg#1\t{SAIL}\nb.jpg#0\t{DOG}\n",
        THREE,
    ),
    "no header, caption first": (["a.jpg", "b.jpg"], "t.tsv", f"{BOAT}\ta.jpg\n{DOG}\tb.jpg\n", TWO),
    "no header, caption first, no quotes": (["a.jpg", "b.jpg"], "t.csv", f"{BOAT},a.jpg\n{DOG},b.jpg\n", TWO),
    "no header, no quotes": (["a.jpg", "b.jpg"], "t.csv", f"a.jpg,{BOAT}\nb.jpg,{DOG}\n", TWO),
    "no header, three columns": (["a.jpg", "b.jpg"], "t.tsv", f"7\ta.jpg\t{BOAT}\n8\tb.jpg\t{DOG}\n", TWO),
    "a name and a space": (["a.jpg", "b.jpg"], "t.txt", f"a.jpg {BOAT}\nb.jpg {DOG}\n", TWO),
    "Fashion Product Images": (
        ["images/101.jpg", "images/102.jpg", "images/2012.jpg"],
        "styles.csv",
        "id,gender,masterCategory,articleType,baseColour,year,usage,productDisplayName\n"
        f"101,Men,Apparel,Casual Shoes,Navy Blue,2012,Casual,{BOAT}\n"
        f"102,Women,Apparel,Sports Shoes,Blue,2012,Casual,{DOG}\n",
        TWO,
    ),
    "Flickr30k on Kaggle": (
        ["flickr30k_images/1.jpg", "flickr30k_images/2.jpg"],
        "results.csv",
        f"image_name| comment_number| comment\n1.jpg| 0| {BOAT}\n1.jpg| 1| {SAIL}\n2.jpg| 0| {DOG}\n",
        THREE,
    ),
    "TextCaps": (
        ["train_images/0a1.jpg", "train_images/0b2.jpg", "test_images/0c3.jpg"],
        "TextCaps_0.1_train.json",
        {
            "dataset_name": "textcaps",
            "data": [
                {
                    "image_id": name,
                    "image_classes": ["Water vehicle"],
                    "flickr_300k_url": f"http://127.0.0.1:1/{name}_z.jpg",
                    "image_name": name,
                    "image_path": f"train/{name}.jpg",
                    "caption_id": 1000,
                    "caption_str": text,
                    "caption_tokens": ["<s>", *text.split()],
                    "reference_strs": [text, SAIL],
                    "set_name": "train",
                }
                for name, text in [("0a1", BOAT), ("0b2", DOG)]
            ],
        },
        TWO,
    ),
    "RedCaps": (
        ["images/pics/k1.jpg", "images/pics/k2.jpg"],
        "annotations/pics_2020.json",
        {
            "info": {"version": "1.0"},
            "annotations": [
                {
                    "image_id": name,
                    "url": f"http://127.0.0.1:1/{name}x.jpg",
                    "raw_caption": f"[OC] {text}",
                    "caption": text,
                    "subreddit": "pics",
                }
                for name, text in [("k1", BOAT), ("k2", DOG)]
            ],
        },
        TWO,
    ),
    "CUHK-PEDES": (
        ["imgs/cam_a/1.bmp", "imgs/Market/2.jpg"],
        "reid_raw.json",
        [
            {"split": "train", "captions": [BOAT, SAIL], "file_path": "cam_a/1.bmp", "processed_tokens": [["a"]]},
            {"split": "train", "captions": [DOG], "file_path": "Market/2.jpg", "processed_tokens": [["two"]]},
        ],
        THREE,
    ),
    "DOCCI": (
        ["images/train_0.jpg", "images/train_1.jpg"],
        "docci_descriptions.jsonlines",
        lines(
            {"example_id": "train_0", "split": "train", "image_file": "train_0.jpg", "description": BOAT},
            {"example_id": "train_1", "split": "train", "image_file": "train_1.jpg", "description": DOG},
        ),
        TWO,
    ),
    "ROCO": (
        ["images/ROCO_00002.jpg", "images/ROCO_00003.jpg"],
        "captions.txt",
        f"ROCO_00002\t {BOAT}\nROCO_00003\t {DOG}\n",
        TWO,
    ),
    "Stanford's paragraphs": (
        ["VG_100K/2356347.jpg", "VG_100K/2317429.jpg"],
        "paragraphs_v1.json",
        [
            {"url": f"http://127.0.0.1:1/VG_100K/{number}.jpg", "image_id": number, "paragraph": text}
            for number, text in [(2356347, BOAT), (2317429, DOG)]
        ],
        TWO,
    ),
    "ids as keys": (["000139.jpg", "000285.jpg"], "t.json", {"139": [BOAT, SAIL], "285": [DOG]}, THREE),
    "ids from a spreadsheet": (["0101.png", "0102.png"], "t.csv", f'SKU;Name\n101.0;{BOAT}\n102.0;"{DOG}"\n', TWO),
}
# The classes are "Boeing 717" and "A320".
LABELLED = {
    "FGVC-Aircraft": (
        ["images/0034309.jpg", "images/1025794.jpg"],
        "images_variant_test.txt",
        "0034309 Boeing 717\n1025794 A320\n",
    ),
    "Tiny ImageNet": (
        ["images/val_0.JPEG", "images/val_1.JPEG"],
        "val_annotations.txt",
        "val_0.JPEG\tBoeing 717\t0\t32\t44\t62\nval_1.JPEG\tA320\t52\t55\t57\t59\n",
    ),
    "an id and one other column": (["train/0a.jpg", "train/0b.jpg"], "t.csv", "id,type\n0a,Boeing 717\n0b,A320\n"),
    "CoOp's splits": (
        ["images/a.jpg", "images/b.jpg"],
        "split_zhou.json",
        {"train": [["a.jpg", 0, "Boeing 717"]], "val": [], "test": [["b.jpg", 1, "A320"]]},
    ),
}


@pytest.mark.parametrize("layout", CAPTIONED)
@pytest.mark.parametrize("on_windows", [False, True])
def test_captions_need_no_flag(tmp_path, layout, on_windows):
    pictures, table, content, expected = CAPTIONED[layout]
    if on_windows:
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        content = "\ufeff" + text.replace("\n", "\r\n") + "\r\n"
    path = build(tmp_path, pictures, table, content)
    assert pairs_of(path) == [(pictures[place], text) for place, text in expected]
    assert is_for_retrieval(path, TrainConfig())


@pytest.mark.parametrize("layout", LABELLED)
def test_labels_need_no_flag(tmp_path, layout):
    pictures = LABELLED[layout][0]
    path = build(tmp_path, *LABELLED[layout])
    assert not is_for_retrieval(path, TrainConfig())
    assert open_file_list(path, TrainConfig(), needs_labels=True).labels() == ["Boeing 717", "A320"]
    assert pairs_of(path, caption_template="a {c}") == list(zip(pictures, ["a Boeing 717", "a A320"], strict=True))


def test_crossmodal_3600_asks_for_the_language(tmp_path):
    texts = {"de": {"caption": ["ein Boot"], "caption/tokenized": ["ein boot"]}, "en": {"caption": [BOAT, SAIL]}}
    path = build(
        tmp_path, ["images/0f.jpg"], "captions.jsonl", lines({"image/key": "0f", "image/locale": "de"} | texts)
    )
    with pytest.raises(InputError, match=r"could each be the caption\. Name it with --csv-caption-key"):
        pairs_of(path)
    assert pairs_of(path, csv_caption_key="en") == [("images/0f.jpg", BOAT), ("images/0f.jpg", SAIL)]
    assert pairs_of(path, csv_caption_key="de.caption/tokenized") == [("images/0f.jpg", "ein boot")]


@pytest.mark.parametrize(
    ("table", "content", "expected"),
    [
        (
            "t.tsv",
            f"{BOAT}\thttp://127.0.0.1:1/a.jpg?w=9\n",
            r"(?s)\(caption, url\).*tsv --url_col url --caption_col cap",
        ),
        ("t.csv", f'URL,TEXT\nhttp://127.0.0.1:1/a,"{BOAT}"\n', "csv --url_col URL --caption_col TEXT"),
        ("t.jsonl", lines({"image": "http://127.0.0.1:1/a.jpg", "text": DOG}), "--url_col image --caption_col text"),
    ],
)
def test_a_table_of_urls_gets_the_command_that_downloads_them(tmp_path, table, content, expected):
    with pytest.raises(InputError, match=expected) as caught:
        pairs_of(path := build(tmp_path, [], table, content))
    assert f"img2dataset --url_list {path} " in str(caught.value)


def test_a_guess_is_announced_and_a_namesake_is_never_guessed(tmp_path, logged):
    path = build(tmp_path, ["day/1.jpg", "night/1.jpg"], "t.csv", f"id,words\n1,{DOG}\n")
    with pytest.raises(InputError, match=r"day or in .*night\. Choose with --data-root"):
        pairs_of(path)
    assert pairs_of(path, data_root=tmp_path / "night") == [("night/1.jpg", DOG)]
    assert "'id' is taken for the image and 'words' is taken for the caption" in logged[-1]
    os.rename(path, tmp_path / "day.csv")
    assert pairs_of(tmp_path / "day.csv") == [("day/1.jpg", DOG)]


def test_a_first_row_whose_picture_is_missing_is_no_header(tmp_path):
    path = build(tmp_path, ["2.jpg", "3.jpg", "3.png"], "t.tsv", f"1\t{BOAT}\n2\t{DOG}\n3\t{SAIL}\n4\t{DOG}\n")
    build(tmp_path, ["4.jpg"], "other", "")
    first, second = open_file_list(path, TrainConfig()).problems
    assert "line 1: there is no file 1 " in first.describe()
    assert "could be 3.jpg or 3.png" in second.reason


def test_splits_are_named_and_can_be_chosen(tmp_path, logged):
    path = build(tmp_path, ["a.jpg"], "t.csv", "image,text,Split\na.jpg,x,Train.\na.jpg,y,Valid\na.jpg,z,test\n")
    assert len(pairs_of(path)) == 3
    assert "train, val, test. Choose with --split" in logged.pop()
    assert pairs_of(path, split="train") == [("a.jpg", "x")]
    assert pairs_of(path, split=["train", "validation"]) == [("a.jpg", "x"), ("a.jpg", "y")]
    assert not logged
    with pytest.raises(InputError, match="no split 'trian'"):
        pairs_of(path, split="trian")


def test_captions_made_of_columns(tmp_path):
    rows = "image,Title,brand,label\na.jpg,Shirt,Acme,top\na.jpg,{brand},,top\na.jpg,,Acme,top\n"
    path = build(tmp_path, ["a.jpg"], "t.csv", rows)

    def captions(*templates):
        return [text for _, text in pairs_of(path, caption_template=templates)]

    assert captions("{title}, {brand}") == ["Shirt, Acme", "{brand}", "Acme"]
    assert captions("a {c}: {title} ({brand})") == ["a top: Shirt (Acme)", "a top: {brand}", "a top (Acme)"]
    assert captions("{title}", "a {c}") == ["Shirt", "a top", "{brand}", "a top", "a top"]
    with pytest.raises(InputError, match=r"'brnad', which .* does not have. Did you mean brand"):
        captions("{brnad}")


def test_a_run_trains_on_one_split_and_evaluates_on_another(runs, cli, tmp_path):
    images = []
    for number in range(24):
        (tmp_path / f"{number}.png").write_bytes(encode(picture(number)))
        split = "val" if number < 5 else "train"
        images.append({"filename": f"{number}.png", "split": split, "sentences": sentences(caption(number))})
    path = build(tmp_path, [], "dataset.json", {"images": images})
    job = runs.finish(train_data=path, split="train", val_data=path, val_split="val")
    assert "19 samples" in job.stderr
    assert "dataset.json: 5 samples" in job.stderr
    assert "All splits" not in job.stderr
    assert cli("inspect", path, "--split", "val", "--json", "-j", 0)[0]["samples"] == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1.jpg 0\n2.jpg 1\n", "--caption-template, to describe the labels"),
        (f"rating,caption\n1,{DOG}\n1,{SAIL}\n2,{DOG}\n", "no column is the image"),
    ],
)
def test_numbers_of_classes_and_ratings_are_neither_captions_nor_pictures(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        pairs_of(build(tmp_path, ["1.jpg", "2.jpg"], "t.csv", content))
