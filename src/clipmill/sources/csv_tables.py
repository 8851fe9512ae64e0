"""CSV and TSV files, as spreadsheets, scripts and people write them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator

from clipmill.errors import InputError
from clipmill.sources.columns import ColumnChooser, Columns, plain
from clipmill.sources.file_list import IMAGE_EXTENSIONS, is_image_name
from clipmill.storage.urls import Place
from clipmill.text_files import open_text

Row = tuple[str, dict[str, object] | str]  # where it is, and its cells or what is wrong with it

_SEPARATORS = (",", "\t", ";", "|")
_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t"}
_LINES_BEFORE_HEADER = 100
_MAX_FIELD = 1 << 20


def read_delimited(path: Place, chooser: ColumnChooser) -> tuple[Columns, Iterator[Row]]:
    csv.field_size_limit(max(_MAX_FIELD, csv.field_size_limit()))
    lines = open_text(path, chooser.options.csv_encoding)
    opening = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    separator, header, first_line = _find_header(opening, chooser, path)
    # A spreadsheet's unnamed columns hold row numbers, or nothing.
    names = [name or f"column_{number}" for number, name in enumerate(header, start=1)]
    columns = chooser.choose(names, str(path))
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Rename one.")

    def rows() -> Iterator[Row]:
        rows_end_in_separator = None
        for line, cells in _split_rows(itertools.chain(opening[first_line:], lines), separator, first_line):
            where, filled = f"{path}, line {line}", _without_empty_end(cells)
            if not filled or (plain(cells[0]) == plain(header[0]) and is_header(filled)):
                continue
            if rows_end_in_separator is None:
                rows_end_in_separator = len(filled) <= len(names) < len(cells)
            if names[-1] == columns.caption:  # any surplus is of a caption that was typed without quotes
                cells = [*filled[: len(names) - 1], separator.join(filled[len(names) - 1 :])]
            elif rows_end_in_separator:
                cells = filled
            if len(cells) > len(names):
                yield where, f"it has {len(cells)} cells, not {len(names)}; put quotes around those with {separator!r}"
            else:
                named = zip(names, header, cells, strict=False)
                yield where, {name: cell.strip() for name, title, cell in named if title or cell.strip()}

    def is_header(cells: list[str]) -> bool:  # again, where files were joined
        return list(map(plain, cells)) == list(map(plain, _without_empty_end(header)))

    return columns, rows()


def _find_header(opening: list[str], chooser: ColumnChooser, path: Place) -> tuple[str, list[str], int]:
    """The separator, the names, and the number of lines up to the first row."""
    given = chooser.options.csv_separator
    separators = [_SEPARATOR_NAMES.get(given, given)] if given else _SEPARATORS
    if len(separators[0]) != 1:
        raise InputError(f"--csv-separator {given!r} must be one character, or `tab`.")
    guesses = [
        (separator, [cell.strip() for cell in cells], number)
        for number, line in enumerate(opening, start=1)
        for separator in separators
        for _, cells in _split_rows(iter([line]), separator, 0)
    ]
    for separator, cells, number in guesses:
        if chooser.is_header(cells):
            return separator, cells, number
        if len(cells) > 1 and any(map(is_image_name, cells)):  # the rows have begun
            for its_separator, above, its_number in reversed(guesses):
                if its_separator == separator and its_number < number and sum(map(bool, above)) > 1:
                    return separator, above, its_number
            if len(cells) == 2 and is_image_name(cells[0]) and not chooser.options.csv_img_key:
                return separator, ["image", "label" if chooser.needs_labels else "caption"], number - 1
            return separator, cells, number
    return max(guesses, key=lambda guess: (min(2, sum(map(bool, guess[1]))), -guess[2]), default=(",", [], 0))


def _split_rows(lines: Iterator[str], separator: str, line_number: int) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its cells.

    Many files have captions that begin with a quote and are not quoted fields. A CSV reader would take the rows
    up to the next quote for part of that caption, so a line whose quoting does not work out is split as it stands.
    """
    mark, extensions = re.escape(separator), "|".join(IMAGE_EXTENSIONS)
    like_a_row = re.compile(rf'\.({extensions})"?\s*{mark}|{mark}[^{mark}\s]*\.({extensions})\s*$', re.IGNORECASE)
    opens_a_field = re.compile(rf'(^|{mark}) *"')
    returned: deque[str] = deque()
    taken: list[str] = []

    def take() -> str | None:
        line = returned.popleft() if returned else next(lines, None)
        if line is not None:
            taken.append(line)
        return line

    def quoted_cells(first: str) -> list[str] | None:
        def following() -> Iterator[str]:
            yield first
            # The image's name may follow the field's closing quote, but no row starts inside a field.
            while (line := take()) is not None and not like_a_row.search(line.replace('""', "").partition('"')[0]):
                yield line

        try:
            return next(csv.reader(following(), delimiter=separator, strict=True, skipinitialspace=separator != " "))
        except csv.Error:
            return None

    while (line := take()) is not None:
        cells = None
        if '"' in line and opens_a_field.search(line):
            cells = quoted_cells(line)
            if cells is None and len(taken) == 1 and '" ' in line:  # perhaps spaces after a closing quote
                cells = quoted_cells(re.sub(rf'" +(?={mark}|\r?$)', '"', line))
        if cells is None:
            returned.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = [_unquoted(cell) for cell in line.rstrip("\r\n").split(separator)]
        yield line_number + 1, cells
        line_number += len(taken)
        taken.clear()


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((number for number, cell in enumerate(cells, start=1) if cell.strip()), default=0)]


def _unquoted(cell: str) -> str:
    text = cell.strip()
    return text[1:-1] if text.count('"') == 2 and text[0] == text[-1] == '"' else cell
