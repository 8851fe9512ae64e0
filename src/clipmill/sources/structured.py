"""JSON, JSON Lines, COCO caption files, Parquet and Arrow, as rows."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from clipmill.errors import InputError, first_line
from clipmill.sources.columns import ColumnChooser, Columns, plain
from clipmill.sources.csv_tables import Row
from clipmill.sources.file_list import is_image_name
from clipmill.storage.files import open_stream
from clipmill.storage.urls import Place
from clipmill.text_files import open_text

_ROWS_FOR_NAMES = 1000


class Number(float):
    """Remembers its spelling, so that the caption 1.50 stays as it was typed."""

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number

    text: str


def parse_json(text: str) -> Any:
    return json.loads(text, parse_float=Number, strict=False)


def read_json(path: Place, chooser: ColumnChooser) -> tuple[Columns, Iterator[Row]]:
    lines = ((n, line) for n, line in enumerate(open_text(path, chooser.options.csv_encoding), start=1) if line.strip())
    opening = list(itertools.islice(lines, 2))
    if len(opening) == 2 and _is_line_by_line(path, *(line for _, line in opening)):
        rows: Iterator[Row] = ((f"{path}, line {n}", _parse_line(line)) for n, line in itertools.chain(opening, lines))
    else:
        rows = _document_rows(path, "".join(open_text(path, chooser.options.csv_encoding)), chooser)
    first_rows = list(itertools.islice(rows, _ROWS_FOR_NAMES))
    names = {plain(name): name for _, row in reversed(first_rows) if isinstance(row, dict) for name in row}
    return chooser.choose(list(names.values()), str(path)), itertools.chain(first_rows, rows)


def read_arrow(path: Place, chooser: ColumnChooser) -> tuple[Columns, Iterator[Row]]:
    _, first = next(arrow_rows(path), ("", {}))
    return chooser.choose(list(first), str(path)), arrow_rows(path)


def arrow_rows(path: Place) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of a Parquet file, or of an Arrow stream as Hugging Face's `datasets` keeps in its cache."""
    import pyarrow.ipc
    import pyarrow.parquet

    is_parquet = path.suffix.lower() == ".parquet"
    try:
        with path.open("rb") if is_parquet else open_stream(path) as file:
            if is_parquet:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(256, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        kind = "Parquet" if is_parquet else "an Arrow stream"
        raise InputError(f"{path} does not read as {kind}: {first_line(error)}") from None


def _is_line_by_line(path: Place, first: str, second: str) -> bool:
    """The content decides, since .json and .jsonl get mixed up. One bad line at the top costs only that line."""
    if isinstance(_parse_line(first), dict):
        return True
    return path.suffix.lower() != ".json" and "[" not in first and isinstance(_parse_line(second), dict)


def _parse_line(line: str) -> dict[str, object] | str:
    try:
        row = parse_json(line.strip().removeprefix("\ufeff").removesuffix(","))
    except (ValueError, RecursionError) as error:
        return f"it is not JSON: {first_line(error).partition(':')[0]}"
    return row if isinstance(row, dict) else "it is not a JSON object"


def _document_rows(path: Place, text: str, chooser: ColumnChooser) -> Iterator[Row]:
    try:
        document = parse_json(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {first_line(error)}.") from None
    if isinstance(document, dict):
        lists = [each for each in document.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        if isinstance(document.get("images"), list) and isinstance(document.get("annotations"), list):
            yield from _coco_rows(path, document)
            return
        if any(map(is_image_name, document)):  # each image's name, with its caption or its fields
            text_name = "label" if chooser.needs_labels else "caption"
            document = [{"image": k, **(v if isinstance(v, dict) else {text_name: v})} for k, v in document.items()]
        elif chooser.is_header(list(document)) and all(isinstance(v, dict | list) for v in document.values()):
            document = _rows_of_columns(document)
        else:
            document = lists[0] if len(lists) == 1 and not chooser.is_header(list(document)) else [document]
    if not isinstance(document, list):
        raise InputError(f"{path} must hold a list of objects, one for each picture.")
    for number, row in enumerate(document, start=1):
        yield f"{path}, item {number}", row if isinstance(row, dict) else "it is not a JSON object"


def _rows_of_columns(columns: dict[str, dict[str, object] | list[object]]) -> list[dict[str, object]]:
    """As pandas writes a table: each column is a list, or a mapping from row names."""
    rows: dict[str, dict[str, object]] = defaultdict(dict)
    for name, cells in columns.items():
        for row, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            rows[str(row)][name] = cell
    return list(rows.values())


def _coco_rows(path: Place, document: dict[str, Any]) -> Iterator[Row]:
    captions = defaultdict(list)
    try:
        for annotation in document["annotations"]:
            captions[str(annotation["image_id"])].append(annotation["caption"])
        images = [(str(image["id"]), image["file_name"], image) for image in document["images"]]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a COCO caption file ({error} is missing): its images need `id` and `file_name`, "
            "and its annotations `image_id` and `caption`."
        ) from None
    for number, name, image in images:
        extras = {key: value for key, value in image.items() if key != "file_name"}
        yield f"{path}, image {number}", {**extras, "image": name, "caption": captions.pop(number, [])}
    for number in captions:
        yield f"{path}, image {number}", "it has captions, but is not among the images"
