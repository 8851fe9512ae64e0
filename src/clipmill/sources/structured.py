"""JSON, JSON Lines and COCO caption files, as rows."""

import contextlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from clipmill.errors import InputError, first_line
from clipmill.sources.cells import Cells, Contents, Number, Row, without_caption_number
from clipmill.sources.columns import ColumnChooser, plain, unnamed
from clipmill.sources.file_list import is_image_name
from clipmill.sources.splits import is_split_name
from clipmill.storage.urls import Place
from clipmill.text_files import open_text

_ROWS_FOR_NAMES = 1000
_KEYS_TO_TRY = 20
_TYPED_EXTRAS = [re.compile(rf'(?P<string>"(?:[^"\\]++|\\.)*+"?)|{extra}') for extra in (r"//.*", r",(?=\s*[\]}])")]


def parse_json(text: str) -> Any:
    """It may have what people type into JSON: // comments, and a comma after the last item."""
    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(text, parse_float=Number, strict=False)
    for pattern in _TYPED_EXTRAS:
        text = pattern.sub(lambda match: match["string"] or " ", text)
    return json.loads(text, parse_float=Number, strict=False)


def read_json(path: Place, chooser: ColumnChooser) -> Contents:
    lines = (
        (n, line) for n, line in enumerate(open_text(path, chooser.options.csv_encoding), start=1) if _is_data(line)
    )
    opening = list(itertools.islice(lines, 2))
    if len(opening) == 2 and _is_line_by_line(path, *(line for _, line in opening)):
        rows: Iterator[Row] = ((f"{path}, line {n}", _parse_line(line)) for n, line in itertools.chain(opening, lines))
    else:
        rows = _document_rows(path, "".join(open_text(path, chooser.options.csv_encoding)), chooser)
    first_rows = list(itertools.islice(rows, _ROWS_FOR_NAMES))
    names = {plain(name): name for _, row in reversed(first_rows) if isinstance(row, dict) for name in row}
    return Contents(list(names.values()), lambda text: itertools.chain(first_rows, () if text is None else rows))


def _is_data(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("//")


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
        if isinstance(document.get("images"), list) and isinstance(document.get("annotations"), list):
            yield from _coco_rows(path, document)
            return
        document = _items_of(document, chooser)
    if not isinstance(document, list):
        raise InputError(f"{path} must hold a list of objects, one for each image.")
    for number, item in enumerate(document, start=1):
        yield f"{path}, item {number}", _cells_of(item) if isinstance(item, dict | list) else "it is not a JSON object"


def _items_of(document: dict[str, Any], chooser: ColumnChooser) -> list[Any]:
    """The rows of an object, which may be keyed by picture, by column or by split, or may wrap a list."""
    keys, values = list(document), document.values()
    is_header = chooser.is_header(keys)
    if any(is_image_name(without_caption_number(key)) for key in keys) or (
        not is_header and any(map(chooser.is_on_disk, keys[:_KEYS_TO_TRY]))
    ):
        text_name = "label" if chooser.needs_labels else "caption"
        return [{"image": k, **(v if isinstance(v, dict) else {text_name: v})} for k, v in document.items()]
    if is_header:
        return _rows_of_columns(document) if all(isinstance(value, dict | list) for value in values) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # pandas, by "split"
        names = list(map(str, document["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in document["data"]]
    lists = {
        key: items
        for key, items in document.items()
        if isinstance(items, list) and items and all(isinstance(item, dict | list) for item in items[:1])
    }
    if splits := list(filter(is_split_name, lists)):
        return [
            {"split": split} | _cells_of(item) if isinstance(item, dict | list) else item
            for split in splits
            for item in lists[split]
        ]
    if any(isinstance(value, str) and is_image_name(value) for value in values):  # a file of one row
        return [document]
    if lists:
        return max(lists.values(), key=len)
    if values and all(isinstance(value, dict) for value in values):
        is_by_column = all(key.isdecimal() for value in values for key in itertools.islice(value, 1))
        return _rows_of_columns(document) if is_by_column else list(values)
    return _rows_of_columns(document) if all(isinstance(value, list) for value in values) else [document]


def _cells_of(item: Cells | list[object]) -> Cells:
    return item if isinstance(item, dict) else {unnamed(place): cell for place, cell in enumerate(item)}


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
