"""Deciding what each column of a table is: by its name or, failing that, by what its first rows hold."""

import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from clipmill.errors import DamagedSampleError, InputError, did_you_mean
from clipmill.sources.caption_templates import CLASS, columns_of, fields_of
from clipmill.sources.cells import Cells, pictures_in, texts_in, value_at
from clipmill.sources.columns import FLAGS, ColumnChooser, is_unnamed, plain
from clipmill.sources.file_list import is_image_name
from clipmill.sources.picture_search import Pictures, PictureSearch
from clipmill.sources.splits import is_split_name
from clipmill.storage.urls import Place, is_url

_CAPTION_WORD = re.compile("caption|description|sentence|paragraph|conversation|message|answer|response|output")
_LABEL_WORD = re.compile("label|class|category")
_KEY_WORD = re.compile("image|img|photo|pic|file|path|sku|product|item|article|(id|key|code|no|number)$")
# Two words, or a few characters of a script that is written without spaces.
_PROSE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{4}")
_LETTER = re.compile(r"[^\W\d_]")
_MOST_REPEATS = 10  # texts that come more often than this are categories


@dataclass(frozen=True)
class Layout:
    pictures: Pictures
    caption: str | None
    label: str | None
    split: str | None
    templates: tuple[str, ...]  # those that name columns
    guessed: dict[str, str]  # the column of each role that its content decided


class LayoutFinder:
    def __init__(self, table: Place, names: list[str], rows: Sequence[Cells], chooser: ColumnChooser) -> None:
        self._table = table
        self._names = names
        self._rows = rows
        self._chooser = chooser
        self._guessed: dict[str, str] = {}

    def find(self, search: PictureSearch, is_for_evaluation: bool) -> Layout:
        chooser, options = self._chooser, self._chooser.options
        pictures = self._pictures(search)
        split = next(filter(self._holds_splits, sorted(self._names, key=lambda name: plain(name) != "split")), None)
        others = [name for name in self._names if name != split and not self._holds_only_pictures(name, pictures)]
        needs_captions = chooser.needs_text and not chooser.needs_labels
        templates = self._column_templates(is_optional=is_for_evaluation) if needs_captions else ()
        caption = label = None
        if templates:
            if any(CLASS in fields_of(template) for template in options.caption_template):
                label = self._text("label", others)
        elif chooser.needs_text:
            if chooser.needs_labels or self._is_described_by_class(others):
                label = self._text("label", others)
            else:
                caption = self._text("caption", others)
        return Layout(pictures, caption, label, split, templates, self._guessed)

    def _is_described_by_class(self, others: list[str]) -> bool:
        chooser = self._chooser
        if chooser.given("caption") or all(map(columns_of, chooser.options.caption_template)):
            return False
        if chooser.candidates("label", self._names):
            return True
        # A file name and a text are a caption, for the template may be meant for another source.
        if chooser.candidates("caption", self._names) or (self._is_pair and self._most(self._names[0], is_image_name)):
            return False
        return bool(self._guess("label", others))

    @property
    def _is_pair(self) -> bool:
        return len(self._names) == 2 and all(map(is_unnamed, self._names))

    def _pictures(self, search: PictureSearch) -> Pictures:
        chooser = self._chooser
        named = chooser.candidates("image", self._names)
        found = search.find(named, self._rows)
        if not found and not chooser.given("image") and (len(named) != 1 or self._holds_urls(named[0])):
            texts = chooser.candidates("label", self._names) + chooser.candidates("caption", self._names)
            others = [name for name in self._names if name not in texts and not self._matches_by_chance(name)]
            found = search.find(others, self._rows)
        if len(found) == 1:
            if [found[0].column] != named:
                self._guessed["image"] = found[0].column
            return found[0]
        columns = [each.column for each in found] or named
        if not columns and not chooser.given("image"):  # each row will say which file is missing
            columns = [name for name in self._names if self._most(name, is_image_name) and not self._holds_urls(name)]
        if not found and all(map(self._holds_urls, columns)):
            self._refuse_urls(columns or self._names)
        return Pictures(self._only("image", columns), search.usual_roots)

    def _refuse_urls(self, columns: list[str]) -> None:
        urls = sorted(filter(self._holds_urls, columns), key=lambda name: not self._most(name, is_image_name))
        if not urls:
            return
        others = [name for name in self._names if name not in urls]
        captions = self._chooser.candidates("caption", others) or self._guess("caption", others)
        url, caption, first_step = urls[0], next(iter(captions), None), ""
        if all(map(is_unnamed, self._names)):
            header = ", ".join({url: "url", caption: "caption"}.get(name, name) for name in self._names)
            url, caption, first_step = (
                "url",
                caption and "caption",
                f"Add a first line that names the columns ({header}). ",
            )
        suffix = self._table.suffix.lower()[1:]
        kind = suffix if suffix in ("csv", "json", "jsonl", "parquet") else "tsv"
        command = ["img2dataset", "--url_list", str(self._table), "--input_format", kind, "--url_col", url]
        command += ["--caption_col", caption] if caption else []
        command += ["--output_format", "webdataset", "--output_folder", "shards"]
        raise InputError(
            f"{self._table} holds the URLs of its images, and clipmill does not download them. {first_step}"
            f"Run this, then give `shards` as the data:\n  {shlex.join(command)}"
        )

    def _text(self, role: str, others: list[str]) -> str:
        named, given = self._chooser.candidates(role, self._names), self._chooser.given(role)
        if named or (given and not (self._is_pair and plain(given) == role)):
            return self._only(role, named)
        self._guessed[role] = self._only(role, self._guess(role, others))
        return self._guessed[role]

    def _guess(self, role: str, others: list[str]) -> list[str]:
        """The columns of the surest kind that the table has."""
        if self._is_pair:  # bare numbers are classes, as in ImageNet's lists
            return [name for name in others if role == "label" or not self._most(name, str.isdecimal)]
        worded = [name for name in others if self._share(name, _LETTER) >= 0.5]
        labels = [name for name in worded if _LABEL_WORD.search(plain(name))]
        hinted = [name for name in worded if _CAPTION_WORD.search(plain(name))]
        if role == "label":
            is_plain = len(others) == 1 and not hinted and not self._chooser.candidates("caption", others)
            return labels or (worded if is_plain or all(map(is_unnamed, others)) else [])
        worded = [name for name in worded if name not in labels + self._chooser.candidates("label", self._names)]
        prose = [name for name in worded if self._share(name, _PROSE) >= 0.5]
        hinted = [name for name in hinted if name in worded]
        varied = [name for name in prose if _MOST_REPEATS * len(set(self._texts(name))) >= len(self._texts(name))]
        titles = [name for name in varied or worded if plain(name).endswith(("name", "title"))]
        return [name for name in hinted if name in prose] or hinted or (titles if len(titles) == 1 else varied)

    def _only(self, role: str, columns: list[str]) -> str:
        if len(columns) == 1:
            return columns[0]
        what = f"{' and '.join(map(repr, columns[:5]))} could each be" if columns else "no column is"
        hint = ""
        if role == "caption" and (
            self._chooser.candidates("label", self._names) or any(map(_may_be_label, self._names))
        ):
            hint = " (or give --caption-template, to describe the labels)"
        elif role == "caption" and columns:
            template = ", ".join(f"{{{name}}}" for name in columns[:2])
            hint = f", or join several with --caption-template {shlex.quote(template)}"
        elif role == "image" and not columns:
            hint = ", and the images' folder with --data-root"
        raise InputError(f"In {self._table}, {what} the {role}. Name it with {FLAGS[role]}{hint}.\n{self._found}")

    @property
    def _found(self) -> str:
        return f"The columns found: {', '.join(repr(name[:40]) for name in self._names[:30]) or 'none'}"

    def _column_templates(self, *, is_optional: bool) -> tuple[str, ...]:
        """A run's templates are meant for its training data, and its validation data may have plain captions."""
        templates = self._chooser.options.caption_template
        wanted = [name for template in templates for name in columns_of(template)]
        present = set(map(plain, self._names))
        missing = [name for name in wanted if not present & {plain(name), plain(name.partition(".")[0])}]
        if is_optional and missing and self._chooser.options.train_data:
            return ()
        if missing:
            raise InputError(
                f"--caption-template names the column {missing[0]!r}, which {self._table} does not have."
                f"{did_you_mean(missing[0], self._names)}\n{self._found}"
            )
        return templates if wanted else ()

    def _matches_by_chance(self, name: str) -> bool:
        """Row numbers as pandas writes them, and ratings or counts, which repeat, would match numbered pictures."""
        has_no_name = name.startswith("Unnamed:") or (is_unnamed(name) and not all(map(is_unnamed, self._names)))
        cells = self._names_in(name)
        is_quantity = len(set(cells)) < len(cells) and not is_unnamed(name) and not _KEY_WORD.search(plain(name))
        return (has_no_name or is_quantity) and self._most(name, str.isdecimal)

    def _holds_splits(self, name: str) -> bool:
        if plain(name) in ("set", "subset", "partition", "usage") or "split" in plain(name):
            return plain(name) == "split" or self._most(name, is_split_name)
        return False

    def _holds_only_pictures(self, name: str, pictures: Pictures) -> bool:
        """A conversation can hold both the picture and its caption."""
        cells = [value_at(row, name) for row in self._rows]
        is_nested = any(isinstance(cell, list | dict) for cell in cells)
        if name == pictures.column:
            return not is_nested or self._share(name, _PROSE) < 0.5 or self._texts(name) == self._names_in(name)
        return any(isinstance(cell, bytes) for cell in cells) or self._holds_urls(name)

    def _holds_urls(self, name: str) -> bool:
        cells = self._names_in(name)
        return bool(cells) and all(is_url(cell) and cell.startswith("http") for cell in cells)

    def _names_in(self, name: str) -> list[str]:
        return [each for row in self._rows for each in pictures_in(value_at(row, name)) if isinstance(each, str)]

    def _most(self, name: str, test: Callable[[str], bool]) -> bool:
        cells = self._names_in(name)
        return 2 * sum(map(test, cells)) > len(cells)

    def _texts(self, name: str) -> list[str]:
        texts = []
        for row in self._rows:
            with suppress(DamagedSampleError):  # the row is reported when it is added
                texts += [text for text in texts_in(value_at(row, name)) if text.strip()]
        return texts

    def _share(self, name: str, pattern: re.Pattern[str]) -> float:
        texts = self._texts(name)
        return sum(bool(pattern.search(text[:200])) and not is_image_name(text) for text in texts) / max(1, len(texts))


def _may_be_label(name: str) -> bool:
    return bool(_LABEL_WORD.search(plain(name))) or is_unnamed(name)
