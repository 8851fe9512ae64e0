"""Word vectors in the text formats of GloVe, word2vec and fastText."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import InputError
from clipmill.storage.urls import Place
from clipmill.text_files import open_text

MAX_WIDTH = 8192
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"BZh9")
_BINARY = re.compile(rb"[\x01-\x08\x0e-\x1a]")
_LARGEST = float(np.finfo(np.float32).max)
_FORM = "Each line must be a word and its numbers, with spaces between them."


class WordVectors(NamedTuple):
    width: int
    found: dict[str, NDArray[np.float32]]


def read_word_vectors(path: Place, wanted: Collection[str]) -> WordVectors:
    """Only the `wanted` words are kept. One that the file lacks takes the first that differs in case alone."""
    _refuse_binary(path)
    lines = _filled_lines(path)
    if (first := next(lines, None)) is None:
        raise InputError(f"{path} is empty. {_FORM}")
    fields = _fields(first[1])
    if len(fields) == 2 and all(field.isdecimal() and len(field) < 19 for field in fields):
        stated_count, width = map(int, fields)
    else:
        stated_count, lines = None, itertools.chain([first], lines)
        width = len(list(itertools.takewhile(_is_number, reversed(fields[1:]))))
    if not 0 < width <= MAX_WIDTH:
        raise InputError(
            f"{path}, line {first[0]}: vectors may have 1 to {MAX_WIDTH:,} numbers, not {width:,}. {_FORM}"
        )

    in_any_case, count = {word.lower() for word in wanted}, 0
    exact: dict[str, NDArray[np.float32]] = {}
    similar: dict[str, NDArray[np.float32]] = {}
    for number, line in lines:
        count += 1
        # Most lines of a large file are not wanted, and counting their spaces is much quicker than reading them.
        if line.count(" ") == width and _normal(line[: line.index(" ")]).lower() not in in_any_case:
            continue
        word, vector = _parse(line, width, f"{path}, line {number:,}")
        if word.lower() in in_any_case:
            similar.setdefault(word.lower(), vector)
            exact.setdefault(word, vector)
    if stated_count not in (None, count):
        raise InputError(f"{path} has {count:,} words, and its first line says {stated_count:,}. It may be truncated.")
    return WordVectors(width, {w: exact.get(w, similar[w.lower()]) for w in wanted if w.lower() in similar})


def _refuse_binary(path: Place) -> None:
    with path.open("rb") as file:
        opening = file.read(4096)
    if opening.startswith(_PACKED):
        raise InputError(f"{path} is compressed. Unpack it, and give the text file.")
    is_wide = opening.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in opening[:4]
    if not is_wide and (b"\0" in opening or _BINARY.search(opening)):
        raise InputError(f"{path} is binary. Give word vectors as text, such as fastText's .vec or GloVe's .txt.")


def _filled_lines(path: Place) -> Iterator[tuple[int, str]]:
    stripped = (line.rstrip(" \t\r\n\x1a") for line in open_text(path, flag=None))
    return ((number, line) for number, line in enumerate(stripped, start=1) if line)


def _fields(line: str) -> list[str]:
    """Other kinds of space, such as the no-break one, occur inside words."""
    return [field for field in line.replace("\t", " ").split(" ") if field]


def _parse(line: str, width: int, where: str) -> tuple[str, NDArray[np.float32]]:
    """The numbers are the last fields. GloVe has words with spaces in them, and words that are a space."""
    fields = _fields(line)
    words, numbers = fields[:-width], fields[-width:]
    is_short = len(fields) < width + (line[0] not in " \t")
    if is_short or (len(words) > 1 and _is_number(words[-1])):
        raise InputError(f"{where} has {len(fields) - 1:,} numbers, and the file's vectors have {width:,}. {_FORM}")
    if wrong := [field for field in numbers if not _is_number(field) or not abs(float(field)) <= _LARGEST]:
        raise InputError(f"{where}: {wrong[0][:40]!r} is not a finite number. {_FORM}")
    return _normal(" ".join(words)), np.array(list(map(float, numbers)), dtype=np.float32)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _normal(word: str) -> str:
    return unicodedata.normalize("NFC", word)
