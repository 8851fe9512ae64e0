"""What a table's cell holds, however deeply it is nested."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from clipmill.errors import DamagedSampleError
from clipmill.sources.captions import as_list
from clipmill.sources.columns import RARER_NAMES, USUAL_NAMES, keyword, plain
from clipmill.sources.file_list import is_image_name

Cells = dict[str, object]
Row = tuple[str, Cells | str]  # where it is, and its cells or what is wrong with it

_TEXT_KEYS = ("caption", "captions", "raw", "text", "title", *RARER_NAMES["caption"], "phrase", "value", "content")
_PICTURE_KEYS = (*USUAL_NAMES["image"], *RARER_NAMES["image"], "images", "imageurl", "url", "src")
_ANSWERERS = ("gpt", "assistant", "model", "bot")


class Contents(NamedTuple):
    """What a reader gives."""

    names: list[str]
    # From the start. It is told the column of text, or None for a first look, in which it reports nothing.
    rows: Callable[[str | None], Iterator[Row]]


class Number(float):
    """Remembers its spelling, so that the caption 1.50 stays as it was typed."""

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number

    text: str


def key_of(row: Mapping[str, object], name: str) -> str | None:
    """However this row spells the name."""
    return name if name in row else next((key for key in row if plain(key) == plain(name)), None)


def value_at(value: object, name: str) -> object:
    """A column's cell. `a.b` is the field b of the cell a, or of each of its items."""
    if isinstance(value, list):
        return [value_at(item, name) for item in value]
    if not isinstance(value, dict):
        return None
    if (key := key_of(value, name)) is not None:
        return value[key]
    outer, _, inner = name.partition(".")
    return value_at(value_at(value, outer), inner) if inner else None


def texts_in(cell: object) -> list[str]:
    """Of an object, its caption fields; of a conversation, the answers."""
    cell = as_list(cell)
    if isinstance(cell, list):
        return [text for item in cell for text in texts_in(item)]
    if isinstance(cell, dict):
        if keyword(value_at(cell, "from") or value_at(cell, "role")) not in ("", *_ANSWERERS):
            return []
        for name in _TEXT_KEYS:
            if texts := texts_in(value_at(cell, name)):
                return texts
        return texts_in(_objects_in(cell))
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell
        return []
    text = cell.decode(errors="surrogateescape") if isinstance(cell, bytes) else str(cell)
    if re.search("[\udc80-\udcff]", text):
        raise DamagedSampleError("it is not in the encoding of the rest of the file")
    return [cell.text if isinstance(cell, Number) else text]


def pictures_in(cell: object) -> list[str | Cells]:
    """Names, and pictures that are stored in the table, as the {bytes, path} of Hugging Face's Parquet files."""
    cell = as_list(cell)
    if isinstance(cell, list):
        return [picture for item in cell for picture in pictures_in(item)]
    if isinstance(cell, bytes):
        return [{"bytes": cell}]
    if isinstance(cell, dict):
        if isinstance(cell.get("bytes"), bytes):
            return [cell]
        for name in _PICTURE_KEYS:
            if pictures := pictures_in(value_at(cell, name)):
                return pictures
        return pictures_in(_objects_in(cell))
    if isinstance(cell, float) and cell.is_integer():  # an id that has been through a spreadsheet
        cell = int(cell)
    name = without_caption_number(str(cell).strip()) if isinstance(cell, str | int) else ""
    return [name] if name else []


def without_caption_number(name: str) -> str:
    """`a.jpg#2` is the third caption of a.jpg."""
    file, _, number = name.rpartition("#")
    return file if number.isdecimal() and is_image_name(file) else name


def _objects_in(fields: Cells) -> list[object]:
    items = (item for value in fields.values() for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, dict)]
