"""Recognising a table's columns by name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from clipmill.errors import InputError
from clipmill.options.common import DataOptions

USUAL_NAMES = {
    "image": ("filepath", "image", "imagepath", "filename", "path", "file", "img", "imgpath", "imagefile", "imagename"),
    "caption": ("title", "caption", "text", "captions"),
    "label": ("label", "class", "category", "classname"),
}
# Taken only where none of the usual names is present.
_RARER_NAMES = {
    "image": ("picture", "photo"),
    "caption": ("description", "sentence", "prompt", "alt"),
    "label": ("group", "groupid"),
}
_FLAGS = {"image": "--csv-img-key", "caption": "--csv-caption-key", "label": "--csv-label-key"}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """`Image Path`, `image_path` and `imagePath` are one name."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


@dataclass(frozen=True)
class Columns:
    image: str
    caption: str | None
    label: str | None


@dataclass(frozen=True)
class ColumnChooser:
    options: DataOptions
    needs_labels: bool
    needs_text: bool = True

    def candidates(self, role: str, names: Iterable[str]) -> list[str]:
        options, names = self.options, list(names)
        given = {"image": options.csv_img_key, "caption": options.csv_caption_key, "label": options.csv_label_key}[role]
        if given in names:
            return [name for name in names if name == given]
        if given:
            return [name for name in names if plain(name) == plain(given)]
        usual = [name for name in names if plain(name) in USUAL_NAMES[role]]
        return usual or [name for name in names if plain(name) in _RARER_NAMES[role]]

    def is_header(self, names: list[str]) -> bool:
        has_text = self.candidates("caption", names) or self.candidates("label", names)
        return bool(self.candidates("image", names) and (has_text or not self.needs_text))

    def choose(self, names: list[str], table: str) -> Columns:
        found = {role: self.candidates(role, names) for role in _FLAGS}
        by_template = self.options.caption_template and not self.options.csv_caption_key
        text_role = "label" if self.needs_labels or (by_template and found["label"]) else "caption"
        roles = ("image", text_role) if self.needs_text else ("image",)
        for role in roles:
            if len(found[role]) != 1:
                what = f"{' and '.join(map(repr, found[role]))} could each be" if found[role] else "no column is"
                has_labels = role == "caption" and found["label"]
                hint = " (or give --caption-template, to describe the labels)" if has_labels else ""
                raise InputError(
                    f"In {table}, {what} the {role}. Name it with {_FLAGS[role]}{hint}.\n"
                    f"The columns found: {', '.join(repr(name[:40]) for name in names[:30]) or 'none'}"
                )
        return Columns(found["image"][0], *(found[role][0] if role in roles else None for role in ("caption", "label")))
