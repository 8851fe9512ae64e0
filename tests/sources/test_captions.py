import json
from collections import Counter

import open_clip
import pytest
import torch

from clipmill.data.tokenization import tokenize
from clipmill.errors import DamagedSampleError
from clipmill.options.data import DataOptions
from clipmill.sources.captions import Captions
from clipmill.sources.records import Record


def chosen(members, draws=1, **options):
    captions = Captions.from_options(DataOptions(**options))
    return Counter(captions.choose(Record("k", "s", b"", members), seed) for seed in range(draws))


def tokens(tokenizer, texts, seed=0):
    return tokenize(tokenizer, texts, [seed] * len(texts))


def test_several_captions_are_drawn_evenly():
    for counts in (
        chosen({"txt": b"one\n\ntwo\r\nthree\n"}, 900, caption_per_line=True),
        chosen({"json": b'{"c": ["one", "two", "", null, "three"]}'}, 900, json_text_key="c"),
        chosen({"txt": b"one", "json": b'{"captions": ["one", "two", "three"]}'}, 900),
    ):
        assert counts.keys() == {"one", "two", "three"}
        assert min(counts.values()) > 250


def test_json_fields_by_priority_or_by_weight():
    members = {"json": json.dumps({"a": " ", "b": "bee", "c": "sea", "d": "dee"}).encode()}
    assert chosen(members, 20, json_text_key="a;b;c") == {"bee": 20}
    counts = chosen(members, 1000, json_text_key="a;b;c;d", json_text_key_probs=[5, 1, 3])
    assert counts.keys() == {"bee", "sea"}
    assert 700 < counts["sea"] < 800
    assert chosen({"json": b'{"a": 1.50}'}, json_text_key="a") == {"1.50": 1}
    assert chosen({"json": b'{"a": "x\\ud83d"}'}, json_text_key="a") == {"x?": 1}


@pytest.mark.parametrize(
    ("members", "options", "reason"),
    [
        ({"txt": "猫の写真です".encode("shift_jis")}, {}, "not UTF-8"),
        ({"txt": b"a" * 100_001}, {}, "over 100,000 characters"),
        ({"json": b"{"}, {"json_text_key": "a"}, "not a JSON object"),
        ({"json": b'{"text": "x"}'}, {"json_text_key": "caption"}, "--json-text-key caption; the fields are text"),
    ],
)
def test_unusable_captions_are_named(members, options, reason):
    with pytest.raises(DamagedSampleError, match=reason):
        chosen(members, **options)


def test_huge_captions_and_many_words_do_not_burden_the_tokenizer(monkeypatch):
    monkeypatch.setattr("clipmill.data.tokenization._MAX_REMEMBERED_WORDS", 10)
    ours, reference = open_clip.SimpleTokenizer(context_length=8), open_clip.SimpleTokenizer(context_length=8)
    assert torch.equal(tokens(ours, ["cat" + " " * 999 + "dog " * 10**6]), reference(["cat" + " dog" * 9]))
    for number in range(60):
        text = f"w{chr(97 + number % 26) * (1 + number // 26)} <end_of_text>"
        assert torch.equal(tokens(ours, [text]), reference([text]))
    assert len(ours.cache) < 15


def test_a_tokenizer_that_drops_words_at_random_follows_the_seed():
    tokenizer = open_clip.SimpleTokenizer(context_length=6, reduction_mask="random")
    first, other, again = (tokens(tokenizer, ["a b c d e f g h i j k l m n"], seed) for seed in (1, 2, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
