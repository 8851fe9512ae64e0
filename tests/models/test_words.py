"""The vocabulary of words, and files of word vectors."""

import gzip
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipmill.errors import InputError
from clipmill.recipes.caption.vocabulary import WordVocabulary
from clipmill.recipes.caption.word_vectors import read_word_vectors
from clipmill.recipes.caption.words import JOIN, join_words, split_words

VECTORS = "the 0.5 -1 2e-1\nNaïve 1 2 3\n. . . 7 8 9\nat the.com 4 4 4\n10 1.5 0 0\ndog 3 2 1\nDog 9 9 9\n"
WANTED = {"the": [0.5, -1, 0.2], "naïve": [1, 2, 3], "10": [1.5, 0, 0], "dog": [3, 2, 1], "Dog": [9, 9, 9]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a t-shirt (red), the dog's: $3.50!", "a|t-shirt|(|red|)|,|the|dog's|:|$|3.50|!"),
        ('say "hi"', f'say|"|{JOIN}|hi|{JOIN}|"'),
        ("एक लाल कुत्ता।", "एक|लाल|कुत्ता|।"),
        ("赤いTシャツ。", "赤|い|T|シ|ャ|ツ|。"),
        ("빨간 개", "빨간|개"),
        ("كلب أحمر", "كلب|أحمر"),
        ("แมวน้อย", "แ|ม|ว|น้|อ|ย"),
    ],
)
def test_words_of_any_script(text, words):
    assert split_words(text) == words.split("|")


@given(st.text() | st.text("ab1 .,-'\"(<>犬の\u0301\u200d\t"))
def test_joining_undoes_splitting(text):
    assert join_words(split_words(text)) == " ".join(unicodedata.normalize("NFC", text).split())


def test_a_vocabulary_keeps_the_frequent_words_and_grows_without_renumbering(tmp_path):
    vocabulary = WordVocabulary(min_frequency=2, max_words=3)
    vocabulary.fit(["A dog", "a DOG runs", "a cat"])
    assert vocabulary.decode(vocabulary.encode("a dog runs")) == "a dog <unknown>"
    before = vocabulary.encode("a dog")
    assert vocabulary.encode("a , dog") == [before[0], vocabulary.unknown, before[1]], "it has met no unusual spacing"
    vocabulary.fit(["cat cat cat owl owl"])
    vocabulary.save(tmp_path)
    (loaded := WordVocabulary()).load(tmp_path)
    assert loaded.encode("a dog cat owl") == [*before, loaded.size - 1, loaded.unknown]
    with pytest.raises(InputError, match="min_frequency=1"):
        WordVocabulary().fit(["all different words"])


@pytest.mark.parametrize(
    "data",
    [
        VECTORS.encode(),
        VECTORS.replace("\n", "\r\n").encode("utf-8-sig"),
        VECTORS.encode("utf-16"),
        VECTORS.encode("cp1252"),
        unicodedata.normalize("NFD", VECTORS).encode(),
        ("7 3\n" + VECTORS.replace("\n", " \n")).encode(),
        ("\n" + VECTORS.replace(" ", "\t") + "\xa0 1 1 1\n\n").encode(),
    ],
    ids=["GloVe", "Windows", "UTF-16", "Western", "decomposed", "word2vec", "tabs"],
)
def test_vectors_read_alike_however_they_were_saved(tmp_path, data):
    (tmp_path / "vectors.txt").write_bytes(data)
    width, found = read_word_vectors(tmp_path / "vectors.txt", [*WANTED, ".", "at", "cat"])
    assert width == 3
    np.testing.assert_equal(found, {word: np.float32(vector) for word, vector in WANTED.items()})


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"a 1 2\nb 1\n", "line 2 has 1 numbers"),
        (b"a 1 2\nb 0.1 0.2 0.3\n", "line 2 has 3 numbers"),
        (b"a 1 2\nb 1 2 3\n", "line 2 has 3 numbers"),
        (b"a 1 2\nb 1 nan\n", "line 2: 'nan'"),
        (b"a 0,5 1,5\n", "line 1"),
        (b"3 2\na 1 2\n", "truncated"),
        (b"1 2\na " + np.float32([0.5, 2]).tobytes(), "is binary"),
        (gzip.compress(b"a 1 2\n", mtime=0), "Unpack"),
    ],
)
def test_a_wrong_file_of_vectors_is_explained(tmp_path, data, reason):
    (tmp_path / "vectors.txt").write_bytes(data)
    with pytest.raises(InputError, match=f"vectors.txt.*{reason}"):
        read_word_vectors(tmp_path / "vectors.txt", ["a", "b"])


@given(st.binary(max_size=40) | st.text("ab 1.e-\n\r\t²", max_size=40).map(str.encode))
def test_any_bytes_give_finite_vectors_or_an_explanation(tmp_path_factory, data):
    (path := tmp_path_factory.getbasetemp() / "vectors.txt").write_bytes(data)
    try:
        width, found = read_word_vectors(path, ["a", "b", "1"])
    except InputError as error:
        assert str(path) in str(error)
    else:
        for vector in found.values():
            assert vector.shape == (width,)
            assert np.isfinite(vector).all()
