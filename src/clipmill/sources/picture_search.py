"""Finding the column that names a table's pictures, and the folder that holds them."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from clipmill.errors import DamagedSampleError, InputError
from clipmill.images.encode import common_extension
from clipmill.sources.archives import is_content
from clipmill.sources.cells import Cells, pictures_in, value_at
from clipmill.sources.columns import plain
from clipmill.sources.file_list import is_image_name
from clipmill.sources.locator import Locator
from clipmill.sources.snapshots import digests_in
from clipmill.storage.urls import Place, is_url

_ROWS_TO_TRY = 12
_MOST_FOLDERS = 40  # more of them are classes, or somebody's home
_LONGEST_PATH = 400
_FOLDER_OF_ANNOTATIONS = re.compile(r"(annotation|text|caption|label|meta|metadata|split|list)s?(_datasets)?$", re.I)
_PICTURE_WORD = re.compile("image|img|photo|pic|file|path")


class Pictures(NamedTuple):
    column: str
    roots: list[str]
    folder_column: str | None = None  # where a row names its picture's folder apart


class PictureSearch:
    def __init__(self, table: Place, data_root: str | None) -> None:
        self._table = table
        self._data_root = data_root
        self.usual_roots = [data_root] if data_root else _usual_roots(table)
        self._locator = Locator(self.usual_roots)

    def locator(self, roots: Sequence[str]) -> Locator:
        return self._locator.under(roots)

    def is_on_disk(self, name: str) -> bool:
        return self._holds(self.usual_roots, name) or self._holds(self._other_roots, name)

    def find(self, columns: Sequence[str], rows: Sequence[Cells]) -> list[Pictures]:
        """Those of the columns that most surely hold pictures, or the names of pictures that exist."""
        rows = rows[:: len(rows) // _ROWS_TO_TRY + 1]
        cells = {column: [pictures_in(value_at(row, column))[:1] for row in rows] for column in columns}
        ranks = {column: _rank(column, [each for own in cells[column] for each in own]) for column in columns}
        for rank in sorted(set(ranks.values()), reverse=True):
            # A bare number can match a file by chance, so most of such a column must.
            needed = 1 if len(columns) == 1 else (len(rows) + 1) // 2
            found = [
                Pictures(column, self.usual_roots) if rank.is_stored else self._place(column, rows, needed)
                for column in columns
                if ranks[column] == rank
            ]
            if any(found):
                return [pictures for pictures in found if pictures]
        return []

    def _place(self, column: str, rows: Sequence[Cells], needed: int) -> Pictures | None:
        def hits(place: Pictures) -> int:
            names = (next(iter(names_in(row, place)), None) for row in rows)
            return sum(self._holds(place.roots, name) for name in names if isinstance(name, str))

        if hits(usual := Pictures(column, self.usual_roots)) >= needed:
            return usual
        roots = [*(root for root in self.usual_roots if root != os.getcwd()), *self._other_roots]
        by_column = (
            Pictures(column, [root], other)
            for root in roots
            for other, value in (rows[0].items() if rows else ())
            if other != column and isinstance(value, str) and value.split("/")[0] in self._locator.folders_in(root)
        )
        if joined := next((place for place in by_column if hits(place) >= needed), None):
            return joined
        counts = {root: hits(Pictures(column, [root])) for root in self._other_roots}
        holders = [root for root, count in counts.items() if count >= needed]
        words = set(_words(self._table.stem))
        namesakes = [root for root in holders if words.intersection(_words(os.path.basename(root)))]
        if len(holders := namesakes or holders) > 1:
            raise InputError(
                f"The images of {self._table} could be in {holders[0]} or in {holders[1]}. Choose with --data-root."
            )
        return Pictures(column, holders) if holders else None

    def _holds(self, roots: Sequence[str], name: str) -> bool:
        if not roots or len(name) > _LONGEST_PATH or (is_url(name) and not is_image_name(name)):
            return False
        try:
            return is_image_name(self._locator.under(roots)(name).path)
        except DamagedSampleError:
            return False

    @cached_property
    def _other_roots(self) -> list[str]:
        """Two levels of folders below the table's, or below the one that holds its folder of annotations."""
        top = self._data_root or str(self._table.parent)
        starts = [top]
        if not self._data_root and _FOLDER_OF_ANNOTATIONS.search(top):
            starts.append(os.path.dirname(top))
        first = list(self._below(starts))
        found = dict.fromkeys([*starts, *first, *self._below(first)])
        return [root for root in found if root == os.getcwd() != top or root not in self.usual_roots]

    def _below(self, folders: Sequence[str]) -> Iterator[str]:
        for folder in folders:
            names = list(filter(is_content, self._locator.folders_in(folder)))
            if len(names) <= _MOST_FOLDERS:
                yield from (os.path.join(folder, name) for name in names)


def names_in(row: Cells, pictures: Pictures) -> list[str | Cells]:
    found = pictures_in(value_at(row, pictures.column))
    if pictures.folder_column:
        return [f"{value_at(row, pictures.folder_column)}/{name}" for name in found]
    return found


class _Rank(NamedTuple):
    is_stored: bool
    has_extension: bool
    is_named_for_pictures: bool
    is_an_id: bool


def _rank(column: str, pictures: Sequence[str | Cells]) -> _Rank:
    is_named = bool(_PICTURE_WORD.search(plain(column)))
    stored = [each["bytes"] for each in pictures if isinstance(each, dict)]
    return _Rank(
        any(is_named or (isinstance(data, bytes) and common_extension(data)) for data in stored),
        any(isinstance(each, str) and is_image_name(each) for each in pictures),
        is_named,
        plain(column).endswith("id"),
    )


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def _usual_roots(table: Place) -> list[str]:
    """Beside the table; the working directory, as in open_clip; and where COCO keeps the images of a split."""
    if digests_in(table.name):  # rows from Python, whose paths have nothing to do with the cache
        return [os.getcwd()]
    folder = table.parent
    split = re.sub(r"^captions_", "", table.stem)
    others = [folder / "images", *([folder / split, folder.parent / split] if split != table.stem else [])]
    return [str(folder), os.getcwd(), *(str(other) for other in others if other.is_dir())]
