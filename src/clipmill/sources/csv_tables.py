"""CSV and TSV files, as spreadsheets, scripts and people write them."""

import csv
import functools
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from clipmill.errors import InputError, listing
from clipmill.sources.cells import Contents, Row, without_caption_number
from clipmill.sources.columns import ColumnChooser, is_unnamed, plain, unnamed
from clipmill.sources.file_list import IMAGE_EXTENSIONS, is_image_name
from clipmill.storage.urls import Place
from clipmill.terminal import log
from clipmill.text_files import open_text

_SEPARATORS = (",", "\t", ";", "|")
_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t"}
_LINES_BEFORE_HEADER = 100
_LINES_FOR_A_FIRST_LOOK = 300
_MAX_FIELD = 1 << 20
_FIRST_SPACE = ""  # as a separator: a name, and then text to the end of the line


class _Line(NamedTuple):
    separator: str
    cells: list[str]
    number: int


def read_delimited(path: Place, chooser: ColumnChooser) -> Contents:
    csv.field_size_limit(max(_MAX_FIELD, csv.field_size_limit()))
    lines = open_text(path, chooser.options.csv_encoding)
    opening = list(itertools.islice(lines, _LINES_FOR_A_FIRST_LOOK))
    separator, header, first_line = _find_header(opening[:_LINES_BEFORE_HEADER], chooser)
    # A spreadsheet's unnamed columns hold row numbers, or nothing.
    names = [name or unnamed(place) for place, name in enumerate(header)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    is_pair = len(names) == 2 and all(map(is_unnamed, header))

    @functools.cache
    def is_valid_csv() -> bool:
        body = itertools.islice(open_text(path, chooser.options.csv_encoding), first_line, None)
        try:
            deque(_strict_reader(body, separator), maxlen=0)
        except csv.Error:
            return False
        return True

    def rows(text_column: str | None) -> Iterator[Row]:
        body = itertools.chain(opening[first_line:], () if text_column is None else lines)
        rows_end_in_separator, suspects = None, []
        for line, cells in _split_rows(body, separator, first_line, is_valid_csv):
            where, filled = f"{path}, line {line}", _without_empty_end(cells)
            if not filled or (plain(cells[0]) == plain(header[0]) and is_header(filled)):
                continue
            if any("\n" in cell or "\r" in cell for cell in cells) and _holds_rows(cells, separator, chooser):
                suspects.append(where)
            if rows_end_in_separator is None:
                rows_end_in_separator = len(filled) <= len(names) < len(cells)
            # Any surplus is of a caption that was typed without quotes.
            if is_pair and len(filled) > 2 and not _is_picture(filled[0], chooser) and text_column != names[1]:
                cells = [separator.join(filled[:-1]), filled[-1]]
            elif text_column is None or (names[-1] == text_column and (is_pair or is_of_captions(text_column))):
                cells = [*filled[: len(names) - 1], separator.join(filled[len(names) - 1 :])]
            elif rows_end_in_separator:
                cells = filled
            if len(cells) > len(names):
                yield where, f"it has {len(cells)} cells, not {len(names)}; put quotes around those with {separator!r}"
            else:
                named = zip(names, header, cells, strict=False)
                yield where, {name: cell.strip() for name, title, cell in named if title or cell.strip()}
        if suspects and text_column is not None:
            log.warning(
                f"{len(suspects):,} quoted cell(s) run over lines that look like rows, and are each read as one cell. "
                f"If the opening quote is part of a caption, put quotes around the caption and double its own:"
                f"{listing(suspects, 3)}"
            )

    def is_header(cells: list[str]) -> bool:  # again, where files were joined
        return list(map(plain, cells)) == list(map(plain, _without_empty_end(header)))

    def is_of_captions(column: str) -> bool:
        return not chooser.needs_labels and column not in chooser.candidates("label", names)

    return Contents(names, rows)


def _find_header(opening: list[str], chooser: ColumnChooser) -> _Line:
    """The separator, the names, and the number of lines up to the first row."""
    given = chooser.options.csv_separator
    separators = [_SEPARATOR_NAMES.get(given, given)] if given else _SEPARATORS
    if len(separators[0]) != 1:
        raise InputError(f"--csv-separator {given!r} must be one character, or `tab`.")

    def split_by(separators: Sequence[str]) -> list[_Line]:
        return [
            _Line(separator, cells, number)
            for number, line in enumerate(opening, start=1)
            for separator in separators
            for _, cells in _split_rows(iter([line]), separator, 0, lambda: False)
        ]

    def stripped(line: _Line) -> _Line:
        return line._replace(cells=[cell.strip() for cell in line.cells])

    guesses = split_by(separators)
    for guess in map(stripped, guesses):
        if chooser.is_header(guess.cells):
            return guess
        if len(guess.cells) > 1 and any(map(is_image_name, guess.cells)):  # the rows have begun
            break
    for lines in (guesses, split_by([] if given else [_FIRST_SPACE])):
        if header := _header_above_pictures(lines, chooser):
            return stripped(header)
    nothing = _Line(",", [], 0)
    return stripped(max(guesses, key=lambda line: (min(2, _filled(line)), -line.number), default=nothing))


def _header_above_pictures(lines: list[_Line], chooser: ColumnChooser) -> _Line | None:
    """For names that say nothing: the rows begin where pictures are named. With no line above, there is no header."""
    rows = [
        (line, place)
        for line in lines
        if _filled(line) > 1
        for place, cell in enumerate(line.cells[:1] if line.separator == _FIRST_SPACE else line.cells)
        if _is_picture(cell, chooser)
    ]
    if not rows:
        return None
    # The right separator finds a picture on most lines, and leaves nothing else in its cell.
    counts = Counter(separator for separator, _ in {(line.separator, line.number) for line, _ in rows})
    first, place = min(rows, key=lambda row: (-counts[row[0].separator], row[0].number, len(row[0].cells[row[1]])))
    alike = [line for line in lines if line.separator == first.separator]
    start = first.number
    for above in reversed(alike[: first.number - 1]):
        if _filled(above) > 1 and len(above.cells) > place and first.separator != _FIRST_SPACE:
            if not re.search(r"\d", above.cells[place]) or not re.search(r"\d", first.cells[place]):
                return above
            start = above.number  # a row whose picture is missing
    own = [line for line, _ in rows if line.separator == first.separator]
    width = min(min(map(_width, own)), max(len(_without_empty_end(line.cells)) for line in own))
    return _Line(first.separator, [unnamed(place) for place in range(width)], start - 1)


def _filled(line: _Line) -> int:
    return sum(bool(cell.strip()) for cell in line.cells)


def _width(line: _Line) -> int:
    """Where only some commas have a space after them, those belong to a caption."""
    spaced = sum(cell.startswith(" ") for cell in line.cells[1:]) if line.separator == "," else 0
    return len(line.cells) - spaced if spaced < len(line.cells) - 1 else len(line.cells)


def _is_picture(cell: str, chooser: ColumnChooser) -> bool:
    name = without_caption_number(cell.strip())
    is_address = re.fullmatch(r"https?://\S+", name)
    return bool(name) and (is_image_name(name) or bool(is_address) or chooser.is_on_disk(name))


def _holds_rows(cells: list[str], separator: str, chooser: ColumnChooser) -> bool:
    """Whether a later line of some cell begins or ends as a row does."""
    inner = (line.split(separator) for cell in cells for line in cell.splitlines()[1:])
    ends = (without_caption_number(end.strip()) for parts in inner if len(parts) > 1 for end in (parts[0], parts[-1]))
    return any(end and ((is_image_name(end) and " " not in end) or chooser.is_on_disk(end)) for end in ends)


def _strict_reader(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=separator != " ")


def _split_rows(
    lines: Iterator[str], separator: str, line_number: int, is_valid_csv: Callable[[], bool]
) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its cells.

    Many files have captions that begin with a quote and are not quoted fields. A CSV reader would take the rows
    up to the next quote for part of that caption, so a line whose quoting does not work out is split as it stands.
    A file that is valid CSV from end to end is taken at its word.
    """
    if separator == _FIRST_SPACE:
        yield from enumerate((line.split(maxsplit=1) for line in lines), start=line_number + 1)
        return
    mark, extensions = re.escape(separator), "|".join(IMAGE_EXTENSIONS)
    like_a_row = re.compile(
        rf'\.({extensions})(#\d+)?"?\s*{mark}|{mark}[^{mark}\s]*\.({extensions})\s*$', re.IGNORECASE
    )
    like_prose = re.compile(rf"[^{mark}]*: [^{mark}]*\.({extensions})", re.IGNORECASE)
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
            while (line := take()) is not None:
                start = line.replace('""', "").partition('"')[0]
                # `Source: a.jpg, page 2` is prose.
                if like_a_row.search(start) and not like_prose.match(start) and not is_valid_csv():
                    return
                yield line

        try:
            return next(_strict_reader(following(), separator))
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
