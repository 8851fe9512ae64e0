"""Classes, each a thing or stuff: their names in a file that people type, and their embeddings in a `.npy` file."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipmill.contracts import Json
from clipmill.errors import InputError, first_line
from clipmill.sources.clip_benchmark import read_lines
from clipmill.sources.columns import plain
from clipmill.storage.files import on_disk, status_of
from clipmill.storage.urls import Place, place_of

MAX_CLASSES = 100_000
_MAX_FILE_BYTES = 1 << 26
_FLAGS = dict.fromkeys(("thing", "things", "true", "yes"), True) | dict.fromkeys(("stuff", "false", "no"), False)
_NAME_COLUMNS = ("name", "names", "class", "classname", "category", "categoryname", "label")
_FLAG_COLUMNS = ("isthing", "thing", "kind", "type", "flag")
_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 20

_Entry = tuple[str, object, object]  # where it is, the name, and the flag if there is one


class Vocabulary(NamedTuple):
    origin: str
    names: tuple[str, ...]
    is_thing: tuple[bool, ...] | None  # None if the file does not say


def thing_flag(value: object) -> bool | None:
    text = str(value).strip().lower()
    try:
        return {1.0: True, 0.0: False}.get(float(text))
    except ValueError:
        return _FLAGS.get(text)


def readable(name: str) -> str:
    return " ".join(name.replace("_", " ").split())


def read_vocabulary(name: str) -> Vocabulary:
    """A name a line, perhaps with `,thing` or `,stuff`; a table of `name` and `isthing`; or the same in JSON."""
    path = _existing(name)
    if status_of(path).size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large for a list of classes.")
    lines = read_lines(path)
    is_json = path.suffix.lower() == ".json" or "".join(lines[:1]).startswith(("[", "{"))
    entries = list(_json_entries(path, "\n".join(lines)) if is_json else _text_entries(path, lines))
    if not 0 < len(entries) <= MAX_CLASSES:
        raise InputError(f"{path} names {len(entries):,} classes. Give from 1 to {MAX_CLASSES:,}, one a line.")
    has_flags = any(flag is not None for _, _, flag in entries)
    for where, label, flag in entries:
        if not isinstance(label, str) or not readable(label):
            raise InputError(f"{path}, {where}: the class has no name.")
        if has_flags and thing_flag(flag) is None:
            raise InputError(f"{path}, {where}: {label[:60]!r} is marked neither `thing` nor `stuff`, as others are.")
    flags = tuple(bool(thing_flag(flag)) for _, _, flag in entries) if has_flags else None
    return Vocabulary(str(path), tuple(readable(str(label)) for _, label, _ in entries), flags)


def read_embeddings(name: str) -> NDArray[np.float32]:
    """Classes x width, with each row scaled to unit length."""
    path = _existing(name)
    try:
        with on_disk(path) as file:
            stored = np.lib.format.open_memmap(file, mode="r")  # a false header cannot ask for memory, and no pickle
    except (ValueError, EOFError, OSError, OverflowError) as error:
        raise InputError(
            f"{path} is not a .npy file of numbers ({first_line(error)}). Write it with numpy.save."
        ) from None
    if stored.dtype.kind not in "fiu" or stored.ndim != 2 or not stored.size or len(stored) > MAX_CLASSES:
        raise InputError(
            f"{path} holds {stored.dtype} in the shape {stored.shape}. "
            f"It needs a row of numbers for each class, and at most {MAX_CLASSES:,} rows."
        )
    with np.errstate(all="ignore"):
        rows = np.array(stored, np.float32)
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    if (unusable := np.flatnonzero(~(np.isfinite(lengths) & (lengths > 0)))).size:
        raise InputError(f"{path}: row {unusable[0]} (counted from 0) is all zeros, or not finite. Compute it again.")
    return rows / lengths


def _existing(name: str) -> Place:
    if not (path := place_of(name)).is_file():
        raise InputError(f"There is no file at {name}.")
    return path


def _json_entries(path: Place, text: str) -> Iterator[_Entry]:
    try:
        document = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {first_line(error)}.") from None
    items = document.get("categories") if isinstance(document, dict) else document
    if not isinstance(items, list):
        raise InputError(f"{path} must hold a list of names, or of objects with `name` and `isthing`.")
    rows = [{plain(k): v for k, v in item.items()} if isinstance(item, dict) else {"name": item} for item in items]
    return _in_order_of_id([(f"item {number}", row) for number, row in enumerate(rows, start=1)])


def _text_entries(path: Place, lines: list[str]) -> Iterator[_Entry]:
    filled = [(number, line) for number, line in enumerate(lines, start=1) if line.strip(f'{_SEPARATORS}" ')]
    filled = [(number, line) for number, line in filled if not line.startswith("#")]
    for place, (_, line) in enumerate(filled[:_LINES_BEFORE_HEADER]):
        for separator in _SEPARATORS:
            header = list(map(plain, _cells(line, separator)))
            is_header = sum(map(bool, header)) > 1 and not {"id", *_FLAG_COLUMNS}.isdisjoint(header)
            if is_header and not set(_NAME_COLUMNS).isdisjoint(header):
                rows = ((number, _cells(text, separator)) for number, text in filled[place + 1 :])
                own = ((number, cells) for number, cells in rows if list(map(plain, cells)) != header)
                return _in_order_of_id([(f"line {n}", dict(zip(header, cells, strict=False))) for n, cells in own])
    has_heading = bool(filled) and plain(filled[0][1]) in _NAME_COLUMNS
    return (_name_and_flag(path, f"line {number}", line) for number, line in filled[has_heading:])


def _name_and_flag(path: Place, where: str, line: str) -> _Entry:
    """A name may itself hold commas, but not beside what looks like an id or a flag."""
    name, flag = line.rstrip(f"{_SEPARATORS} "), None
    found = re.fullmatch(rf"(.*)[{_SEPARATORS}]([^{_SEPARATORS}]*)", name)
    if found and thing_flag(found[2].strip(' "')) is not None:
        name, flag = found[1], found[2].strip(' "')
    cells = [cell.strip(' "').lower() for cell in re.split(f"[{_SEPARATORS}]", name)]
    if len(cells) > 1 and any(cell.isdecimal() or cell in ("thing", "stuff") for cell in cells):
        raise InputError(
            f"{path}, {where}: {line[:60]!r} is not a name, perhaps followed by `,thing` or `,stuff`. "
            "Other columns need a header, such as `id,name,isthing`."
        )
    return where, _unquoted(name), flag


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader(io.StringIO(line), delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _in_order_of_id(rows: list[tuple[str, Json]]) -> Iterator[_Entry]:
    """That is the order of a COCO file's classes, and of the rows of their embeddings."""
    if all(re.fullmatch(r"[0-9]{1,18}", str(row.get("id"))) for _, row in rows):
        rows.sort(key=lambda pair: int(pair[1]["id"]))
    for where, row in rows:
        name, flag = (next((row[key] for key in keys if key in row), None) for keys in (_NAME_COLUMNS, _FLAG_COLUMNS))
        yield where, name, flag
