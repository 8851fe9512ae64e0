"""Recognising a table's columns by name."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from clipmill.options.data import DataOptions

USUAL_NAMES = {
    "image": ("filepath", "image", "imagepath", "filename", "path", "file", "img", "imgpath", "imagefile", "imagename"),
    "caption": ("title", "caption", "text", "captions"),
    "label": ("label", "class", "category", "classname"),
}
# Taken only where none of the usual names is present.
RARER_NAMES = {
    "image": ("picture", "photo"),
    "caption": ("description", "sentence", "prompt", "alt"),
    "label": ("group", "groupid"),
}
FLAGS = {"image": "--csv-img-key", "caption": "--csv-caption-key", "label": "--csv-label-key"}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """`Image Path`, `image_path` and `imagePath` are one name."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def keyword(cell: object) -> str:
    """A word from a fixed set, such as a split's name, however it was typed."""
    return "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip().rstrip(".").casefold()


def unnamed(place: int) -> str:
    """The name of a column that has none; the first is `column_1`."""
    return f"column_{place + 1}"


def is_unnamed(name: str) -> bool:
    return bool(re.fullmatch(r"column_\d+", name))


@dataclass(frozen=True)
class ColumnChooser:
    options: DataOptions
    needs_labels: bool
    needs_text: bool = True
    names_classes: bool = True  # numbered classes get the names that the file has for them
    is_on_disk: Callable[[str], bool] = lambda _: False  # whether a cell names a picture near the table

    def given(self, role: str) -> str | None:
        options = self.options
        return {"image": options.csv_img_key, "caption": options.csv_caption_key, "label": options.csv_label_key}[role]

    def candidates(self, role: str, names: Iterable[str]) -> list[str]:
        given, names = self.given(role), list(names)
        if given in names:
            return [name for name in names if name == given]
        if given:
            spellings = [name for name in names if plain(name) == plain(given)]
            is_nested = "." in given and plain(given.partition(".")[0]) in map(plain, names)
            return [given] if is_nested and not spellings else spellings
        usual = [name for name in names if plain(name) in USUAL_NAMES[role]]
        return usual or [name for name in names if plain(name) in RARER_NAMES[role]]

    def is_header(self, names: list[str]) -> bool:
        has_text = self.candidates("caption", names) or self.candidates("label", names)
        return bool(self.candidates("image", names) and (has_text or not self.needs_text))
