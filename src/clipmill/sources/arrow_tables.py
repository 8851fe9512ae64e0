"""Parquet files, and Arrow streams as Hugging Face's `datasets` keeps them, a few megabytes at a time."""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from clipmill.errors import InputError, first_line
from clipmill.sources.cells import Contents
from clipmill.sources.columns import ColumnChooser
from clipmill.storage.files import open_stream
from clipmill.storage.urls import Place

if TYPE_CHECKING:
    import pyarrow

_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 1024


def read_arrow(path: Place, chooser: ColumnChooser) -> Contents:
    with _opened(path) as (schema, _):
        names = list(schema.names)
    return Contents(names, lambda _: arrow_rows(path, names_classes=chooser.names_classes))


def arrow_rows(
    path: Place, *, names_classes: bool = False, columns: list[str] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of a Parquet file, only the `columns` are read, if they are given."""
    with _opened(path, columns) as (schema, batches):
        classes = class_names_in(schema) if names_classes else {}
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield f"{path}, row {number}", with_class_names(row, classes)


@contextlib.contextmanager
def _opened(
    path: Place, columns: list[str] | None = None
) -> Iterator[tuple["pyarrow.Schema", Iterator["pyarrow.RecordBatch"]]]:
    import pyarrow.ipc
    import pyarrow.parquet

    is_parquet = path.suffix.lower() == ".parquet"
    try:
        with path.open("rb") if is_parquet else open_stream(path) as file:
            if is_parquet:
                # Without a buffer size, or with pre-buffering, a whole row group is read at once.
                table = pyarrow.parquet.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
                yield table.schema_arrow, _batches_by_row_group(table, columns)
            else:
                stream = pyarrow.ipc.open_stream(file)
                yield stream.schema, (part for batch in stream for part in _slices(batch))
    except (pyarrow.ArrowException, OSError) as error:
        kind = "Parquet" if is_parquet else "an Arrow stream"
        raise InputError(f"{path} does not read as {kind}: {first_line(error)}") from None


def _batches_by_row_group(
    table: "pyarrow.parquet.ParquetFile", columns: list[str] | None
) -> Iterator["pyarrow.RecordBatch"]:
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        rows = _rows_in_a_batch(group.num_rows, group.total_byte_size)
        yield from table.iter_batches(rows, row_groups=[number], columns=columns, use_threads=False)


def _slices(batch: "pyarrow.RecordBatch") -> Iterator["pyarrow.RecordBatch"]:
    rows = _rows_in_a_batch(len(batch), batch.nbytes)
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _rows_in_a_batch(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(1, size)))


def class_names_in(schema: "pyarrow.Schema") -> dict[str, list[str]]:
    """Of the columns that `datasets` has marked as a `ClassLabel`, or as a list of them."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        kinds = {
            name: kind[0] if isinstance(kind, list) else kind.get("feature", kind) for name, kind in features.items()
        }
        return {
            column: [str(name).replace("_", " ") for name in kind["names"]]
            for column, kind in kinds.items()
            if kind.get("_type") == "ClassLabel" and column in schema.names
        }
    except (KeyError, ValueError, TypeError, AttributeError, IndexError):
        return {}


def with_class_names(row: dict[str, Any], classes: dict[str, list[str]]) -> dict[str, Any]:
    return row | {column: _named(row[column], names) for column, names in classes.items()}


def _named(cell: object, names: list[str]) -> object:
    if isinstance(cell, list):
        return [_named(item, names) for item in cell]
    if isinstance(cell, int):
        return names[cell] if 0 <= cell < len(names) else None  # test splits have -1
    return cell
