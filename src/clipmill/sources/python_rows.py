"""The rows of a DataFrame, a Hugging Face Dataset or an indexable dataset, as values that JSON can hold."""

import contextlib
import datetime
import decimal
import io
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from clipmill.config.arguments import Indexable, path_text
from clipmill.errors import InputError
from clipmill.images.decode import visible_copy
from clipmill.images.encode import common_extension
from clipmill.options.import_paths import outside_code
from clipmill.sources.arrow_tables import class_names_in, with_class_names
from clipmill.storage.urls import Url

Row = Mapping[Any, object]  # a DataFrame's columns may have names of any type
LibraryData = Any  # of pandas or datasets, which are not imported here
_IMAGE = (bytes, str, os.PathLike, Url, Image.Image, np.ndarray)
_ARROW_ROWS = 64


class ImageBytes(NamedTuple):
    data: bytes
    extension: str


def rows_of(data: LibraryData) -> tuple[int, Iterator[Row]]:
    """Their number, and the rows."""
    kind = type(data).__name__
    if not isinstance(data, Indexable) or _is_streamed(data):
        raise InputError(
            f"Data of type {kind} cannot be read by index. Give a path, a DataFrame, or an object with __len__ and "
            "__getitem__."
        )
    with outside_code(f"The length of this {kind}"):
        count = len(data)
    if not count:
        raise InputError(f"There are no samples in this {kind}.")
    if hasattr(data, "itertuples"):
        return count, _rows_of_frame(data)
    if hasattr(data, "with_format") and getattr(data, "format", {}).get("type") != "custom":
        return count, _rows_of_hugging_face(data)
    return count, (_item(getattr(data, "iloc", data), number) for number in range(count))


def is_row(item: object) -> bool:
    """As opposed to a whole dataset."""
    if isinstance(item, list | tuple):
        return not (item and isinstance(item[0], list | tuple | Mapping))
    return isinstance(item, _IMAGE) or hasattr(item, "dtype")


def plain_row(number: int, row: Row, save_image: Callable[[ImageBytes], str]) -> dict[str, object]:
    """An image that has no file is replaced by the path that `save_image` gives it."""

    def plain(cell: LibraryData, column: object) -> object:
        if isinstance(cell, Mapping):
            if cell.keys() == {"bytes", "path"}:  # an image of Hugging Face's
                return plain(cell["bytes"] or cell["path"], column)
            return {str(key): plain(each, column) for key, each in cell.items()}
        if image := as_image(cell):
            return save_image(image)
        if getattr(cell, "ndim", 0) > 1:
            raise InputError(
                f"In row {number}, {column!r} is an array of shape {tuple(cell.shape)} and type {cell.dtype}. Give "
                "images before any transform: as paths, bytes, Pillow images or uint8 NumPy arrays."
            )
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        if isinstance(cell, list | tuple):
            return [plain(each, column) for each in cell]
        if cell is None or isinstance(cell, str | int):
            return cell
        if isinstance(cell, float):
            return cell if math.isfinite(cell) else None
        if isinstance(cell, bytes):
            return cell.decode()
        if isinstance(cell, os.PathLike | Url):
            return path_text(cell)
        if isinstance(cell, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID):
            return str(cell)
        raise InputError(
            f"In row {number}, {column!r} has a value of type {type(cell).__name__}. Convert it to text, or leave "
            "the column out."
        )

    return {str(column): plain(cell, column) for column, cell in row.items()}


def as_image(cell: object) -> ImageBytes | None:
    """Without loss. Bytes are text only if they are UTF-8 without the control characters of a binary file."""
    if isinstance(cell, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in cell.decode():
                return None
        return ImageBytes(cell, common_extension(cell) or "jpg")  # decoding goes by the content
    if isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.ndim > 1 and cell.shape[2:] in ((), (3,), (4,)):
        cell = Image.fromarray(cell)
    if not isinstance(cell, Image.Image):
        return None
    encoded = io.BytesIO()
    with contextlib.suppress(OSError):  # Pillow decodes only now, and an empty image counts as damaged
        visible_copy(cell).save(encoded, "PNG", compress_level=1, icc_profile=None)
    return ImageBytes(encoded.getvalue(), "png")


def _is_streamed(data: object) -> bool:
    """torch's and Hugging Face's iterable datasets have a `__getitem__` that gives no rows."""
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _rows_of_frame(frame: LibraryData) -> Iterator[Row]:
    if not frame.columns.is_unique:
        raise InputError(f"This DataFrame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    for cells, gaps in zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True):
        yield {name: None if gap else cell for name, cell, gap in zip(frame.columns, cells, gaps, strict=True)}


def _rows_of_hugging_face(dataset: LibraryData) -> Iterator[Row]:
    """As they are stored, so that no image is decoded."""
    classes = class_names_in(dataset.features.arrow_schema)
    for batch in dataset.with_format("arrow").iter(_ARROW_ROWS):
        yield from (with_class_names(row, classes) for row in batch.to_pylist())


def _item(data: LibraryData, number: int) -> Row:
    """A mapping, an image, or an image with its captions or its class."""
    with outside_code(f"Item {number} of the {type(data).__name__}"):
        item = data[number]
    if isinstance(item, Mapping):
        return item
    if not isinstance(item, list | tuple):
        return {"image": item}
    if len(item) != 2:
        raise InputError(
            f"Item {number} has {len(item)} parts. It must be an image and its caption, or a dict of named columns."
        )
    image, text = item
    if not isinstance(text := text.tolist() if hasattr(text, "tolist") else text, int):
        return {"image": image, "caption": text}
    while not hasattr(data, "classes") and hasattr(data, "indices") and hasattr(data, "dataset"):  # torch's Subset
        data = data.dataset
    names: Sequence[object] = getattr(data, "classes", ())  # as torchvision has them
    return {"image": image, "label": str(names[text]).replace("_", " ") if text in range(len(names)) else text}
