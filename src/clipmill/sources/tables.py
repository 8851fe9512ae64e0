"""Adding a table's rows to a `FileList`."""

import io
import os
import re

from clipmill.errors import DamagedSampleError
from clipmill.options.common import DataOptions
from clipmill.sources.columns import ColumnChooser, Columns, plain
from clipmill.sources.csv_tables import read_delimited
from clipmill.sources.file_list import Blob, FileList
from clipmill.sources.locator import Locator
from clipmill.sources.structured import Number, read_arrow, read_json
from clipmill.storage.urls import Place
from clipmill.terminal import track

READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".tab": read_delimited,
    ".txt": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": read_arrow,
    ".arrow": read_arrow,
}


def list_table(path: Place, listing: FileList, options: DataOptions) -> None:
    columns, rows = READERS[path.suffix.lower()](path, ColumnChooser(options, listing.needs_labels, listing.needs_text))
    locate = Locator([options.data_root] if options.data_root else _usual_roots(path))
    for where, row in track(rows, f"reading {path.name}", None):
        if isinstance(row, str):
            listing.reject(where, row)
            continue
        try:
            _add_row(listing, where, row, columns, locate)
        except DamagedSampleError as error:
            listing.reject(where, str(error))


def _usual_roots(table: Place) -> list[str]:
    """Beside the table; the working directory, as in open_clip; and where COCO keeps the images of a split."""
    folder = table.parent
    split = re.sub(r"^captions_", "", table.stem)
    others = [folder / "images", *([folder / split, folder.parent / split] if split != table.stem else [])]
    return [str(folder), os.getcwd(), *(str(other) for other in others if other.is_dir())]


def _add_row(listing: FileList, where: str, row: dict[str, object], columns: Columns, locate: Locator) -> None:
    def pop(column: str | None) -> object:
        if not column:
            return None
        spellings = (name for name in row if plain(name) == plain(column))
        return row.pop(column if column in row else next(spellings, ""), None)

    cell, captions, labels = pop(columns.image), _texts(pop(columns.caption)), _texts(pop(columns.label))
    name, image = image_in(cell, listing, locate)
    listing.add(f"{where} ({name})", name, image, captions, labels[0].strip() if labels else None, row)


def image_in(cell: object, listing: FileList, locate: Locator) -> tuple[str, Blob]:
    """A path, or the bytes themselves, alone or in the {bytes, path} of Hugging Face's Parquet files."""
    name, data = (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (cell, cell)
    if isinstance(data, bytes):
        return name if isinstance(name, str) else f"{len(listing):09}", listing.hold(io.BytesIO(data))
    if not isinstance(name, str) or not name.strip():
        raise DamagedSampleError("it names no picture")
    return name.strip(), locate(name.strip())


def _texts(cell: object) -> list[str]:
    texts = []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, dict | list):
            raise DamagedSampleError("its caption or label is not text")
        if item is not None and item == item:  # pandas writes NaN for an empty cell
            text = item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)
            if re.search("[\udc80-\udcff]", text):
                raise DamagedSampleError("it is not in the encoding of the rest of the file")
            texts.append(item.text if isinstance(item, Number) else text)
    return texts
