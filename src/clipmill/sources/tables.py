"""Adding a table's rows to a `FileList`."""

import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence

from clipmill.errors import DamagedSampleError
from clipmill.options.data import DataOptions
from clipmill.sources.arrow_tables import read_arrow
from clipmill.sources.caption_templates import CLASS, columns_of, fill
from clipmill.sources.captions import as_list
from clipmill.sources.cells import Cells, Row, key_of, texts_in, value_at
from clipmill.sources.columns import FLAGS, ColumnChooser, plain
from clipmill.sources.csv_tables import read_delimited
from clipmill.sources.file_list import Blob, FileList
from clipmill.sources.locator import Locator
from clipmill.sources.picture_search import PictureSearch, names_in
from clipmill.sources.snapshots import digests_in
from clipmill.sources.splits import SplitChooser, split_in_path, standard_name
from clipmill.sources.structured import read_json
from clipmill.sources.table_files import ARROW, DELIMITED, JSON
from clipmill.sources.table_layout import Layout, LayoutFinder
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log, track

READERS = dict.fromkeys(DELIMITED, read_delimited) | dict.fromkeys(JSON, read_json) | dict.fromkeys(ARROW, read_arrow)
_SAMPLE_ROWS = 200
_SAMPLE_ROWS_OF_ARROW = 16  # they may hold pictures


class Table:
    """A file whose first rows have been read, and whose columns are known."""

    def __init__(self, path: Place, options: DataOptions, listing: FileList) -> None:
        search, suffix = PictureSearch(path, options.data_root), path.suffix.lower()
        chooser = ColumnChooser(
            options, listing.needs_labels, listing.needs_text, listing.names_are_prompts, search.is_on_disk
        )
        contents = READERS[suffix](path, chooser)
        opening = list(
            itertools.islice(contents.rows(None), _SAMPLE_ROWS_OF_ARROW if suffix in ARROW else _SAMPLE_ROWS)
        )
        self.sample = [row for _, row in opening if isinstance(row, dict)]
        self.layout = LayoutFinder(path, contents.names, self.sample, chooser).find(search, listing.is_for_evaluation)
        self.locate = search.locator(self.layout.pictures.roots)
        self._contents = contents

    def rows(self) -> Iterator[Row]:
        return self._contents.rows(self.layout.caption or self.layout.label or "")


def list_tables(paths: Sequence[Place], listing: FileList, options: DataOptions) -> None:
    splits = SplitChooser(listing.origin, options.split, listing.is_for_evaluation)
    origin = place_of(listing.origin)
    # Folders above the data set, or above a pattern's first wildcard, say nothing about its splits.
    root = os.path.dirname(re.split(r"[{*?[]", listing.origin)[0])
    if is_folder := origin.is_dir():
        root = str(origin)
    of_files = {path: "" if path == origin else split_in_path(str(path).removeprefix(root)) for path in paths}
    if is_folder:
        splits.default_among(of_files.values())
    has_splits = is_split_by_file = any(of_files.values())
    notes = set()
    for path, split in of_files.items():
        if is_split_by_file and not splits.keeps(split):
            continue
        table = Table(path, options, listing)
        for digest in digests_in(path.name):
            listing.cover(digest)
        column = None if is_split_by_file else table.layout.split
        has_splits |= bool(column)
        if (note := _describe_guesses(table.layout)) and note not in notes:
            log.info(f"note: in {path}, {note}")
            notes.add(note)
        for where, row in track(table.rows(), f"reading {path.name}", None):
            if isinstance(row, str):
                listing.reject(where, row)
            elif not column or splits.keeps(standard_name(value_at(row, column))):
                for part in _parts_of(row, table.layout):
                    _add_row(listing, where, part, table, whole=row)
    if has_splits:
        splits.report()
    else:
        splits.report_none()


def _describe_guesses(layout: Layout) -> str:
    if not layout.guessed:
        return ""
    guesses = " and ".join(f"{column!r} is taken for the {role}" for role, column in layout.guessed.items())
    return f"{guesses}. Is that wrong? Give {' or '.join(FLAGS[role] for role in layout.guessed)}."


def _parts_of(row: Cells, layout: Layout) -> list[Cells]:
    """In a list of objects that each have a picture and a text, those two belong together."""
    outer = {
        key_of(row, name.partition(".")[0]) for name in (layout.pictures.column, layout.caption or layout.label or "")
    }
    if len(outer) > 1 or (key := outer.pop()) is None or not isinstance(items := as_list(row[key]), list):
        return [row]
    parts = [row | {key: item} for item in items]
    return parts if parts and all(names_in(part, layout.pictures) for part in parts) else [row]


def _add_row(listing: FileList, where: str, row: Cells, table: Table, whole: Cells) -> None:
    """A row with several pictures gives a sample for each."""
    layout = table.layout
    try:
        labels = texts_in(value_at(row, layout.label)) if layout.label else []
        label = labels[0].strip() if labels else None
        captions = texts_in(value_at(row, layout.caption)) if layout.caption else []
        for template in layout.templates:
            values = {name: ", ".join(texts_in(value_at(row, name))).strip() for name in columns_of(template)}
            captions.append(fill(template, values | {CLASS: label or ""}))
    except DamagedSampleError as error:
        listing.reject(where, str(error))
        return
    used = {key_of(row, column) for column in (layout.pictures.column, layout.caption, layout.label) if column}
    if "image" in layout.guessed and plain(layout.pictures.column).endswith("id"):
        used.discard(layout.pictures.column)  # it may also be the key of a group
    extras = {name: cell for name, cell in row.items() if name not in used}
    for cell in names_in(row, layout.pictures) or [""]:
        try:
            name, image = image_in(cell, listing, table.locate)
            listing.add(f"{where} ({name})", name, image, captions, label, extras, whole.values())
        except DamagedSampleError as error:
            listing.reject(where, str(error))


def image_in(cell: object, listing: FileList, locate: Locator) -> tuple[str, Blob]:
    """A path, or the bytes themselves, alone or in the {bytes, path} of Hugging Face's Parquet files."""
    name, data = (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (cell, cell)
    if isinstance(data, bytes):
        return name if isinstance(name, str) else f"{len(listing):09}", listing.hold(io.BytesIO(data))
    if not isinstance(name, str) or not name.strip():
        raise DamagedSampleError("it names no image")
    return name.strip(), locate(name.strip())
