"""Parquet metadata: DataComp's, or a store of embeddings."""

import functools
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from numpy.typing import NDArray
from pyarrow import types

from clipmill.curation.options import DEFAULT_ARCH
from clipmill.embeddings.store import Store
from clipmill.errors import InputError, first_line
from clipmill.images.blur import FACE_FIELD
from clipmill.shards.subsets import UID, Uids, from_hex
from clipmill.storage.files import statuses_of
from clipmill.storage.service import Status
from clipmill.storage.urls import Place, is_url, place_of
from clipmill.terminal import track
from clipmill.text_files import decode_text

SHOWN = pyarrow.schema(
    [
        *((name, pyarrow.string()) for name in ("uid", "key", "caption", "url", "source_path")),
        ("record", pyarrow.int64()),
    ]
)
_EMBEDDINGS = "image_embedding"
_EMBEDDINGS_AT_ONCE = 4096


class EmbeddedRows(NamedTuple):
    uids: Uids
    columns: pyarrow.RecordBatch
    embeddings: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Metadata:
    """A folder of Parquet files with a row for each sample: a store, DataComp's metadata, or a user's own."""

    folder: Place
    files: list[Place]
    schema: pyarrow.Schema  # of the first file
    store: Store | None
    arch: str  # the model whose scores and embeddings are meant, in DataComp's metadata

    @classmethod
    def open(cls, folder: Place, arch: str = DEFAULT_ARCH) -> Self:
        """Refuses a store that is unfinished."""
        if store := Store.find(folder):
            store = Store.open(folder, store.info.kind)
            files = [store.path_of(part) for part in range(store.part_count)]
        else:
            files = sorted(folder.glob("[!.]*.parquet"), key=str)
        if not files:
            raise InputError(f"There are no .parquet files in {folder}. `clipmill embed` writes them for any data.")
        with _opened(files[0], []) as file:
            return cls(folder, files, file.schema_arrow, store, arch)

    def __contains__(self, column: str) -> bool:
        return column in self.schema.names

    @property
    def caption_column(self) -> str:
        return "caption" if "caption" in self and "text" not in self else "text"

    @property
    def score_column(self) -> str:
        datacomps = f"clip_{self.arch}_similarity_score"
        return "score" if "score" in self and datacomps not in self and self.arch == DEFAULT_ARCH else datacomps

    @property
    def numeric_columns(self) -> list[str]:
        return [each.name for each in self.schema if types.is_floating(each.type) or types.is_integer(each.type)]

    def image_embeddings(self, path: Place, columns: Sequence[str] = ()) -> Iterator[EmbeddedRows]:
        """Some of a file's rows at a time. The embeddings are in a column, or in DataComp's .npz beside the file."""
        if _EMBEDDINGS in self:
            if self.arch != DEFAULT_ARCH:
                raise InputError(f"--arch chooses among DataComp's embeddings, and {self.folder} has its own.")
            for uids, batch in read_batches(path, [*columns, _EMBEDDINGS], _EMBEDDINGS_AT_ONCE):
                yield EmbeddedRows(uids, batch, _as_matrix(batch[_EMBEDDINGS], path))
            return
        matrix, start = _read_npz(path, f"{self.arch}_img"), 0
        for uids, batch in read_batches(path, columns, _EMBEDDINGS_AT_ONCE):
            yield EmbeddedRows(uids, batch, matrix[start : start + len(uids)].astype(np.float32))
            start += len(uids)

    def describe_rows(self, rows: NDArray[np.int64]) -> pyarrow.Table:
        """The `SHOWN` columns of these rows, which are numbered through all the files. One that is missing is null."""
        stored = {name: self.caption_column if name == "caption" else name for name in SHOWN.names}
        columns = [column for column in stored.values() if column in self]
        wanted, places = np.unique(rows, return_inverse=True)
        found, start = [SHOWN.empty_table()], 0
        for path in track(self.files, "looking samples up", len(self.files)):
            with _opened(path, columns) as file:
                end = start + file.metadata.num_rows
                if len(own := wanted[slice(*np.searchsorted(wanted, [start, end]))] - start):
                    table = file.read(columns, use_threads=False).take(own)
                    parts = [table[name] if name in columns else pyarrow.nulls(len(own)) for name in stored.values()]
                    found.append(pyarrow.table(parts, SHOWN.names).cast(SHOWN))
            start = end
        return pyarrow.concat_tables(found).take(places)


def read_batches(
    path: str | Place, columns: Sequence[str], size: int = 1 << 16
) -> Iterator[tuple[Uids, pyarrow.RecordBatch]]:
    """The uids and those columns, some rows at a time."""
    with _opened(place_of(path), columns) as file:
        for batch in file.iter_batches(size, columns=list(dict.fromkeys(["uid", *columns])), use_threads=False):
            yield from_hex(batch["uid"].to_pylist(), str(path)), batch


def numbers_in(batch: pyarrow.RecordBatch, column: str) -> np.ndarray:
    """In the column's own precision, as pandas would compare them. A null is NaN, which passes no test."""
    return batch[column].to_numpy(zero_copy_only=False)


@contextmanager
def _opened(path: Place, columns: Sequence[str]) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        with path.open("rb") as stored, pyarrow.parquet.ParquetFile(stored) as file:
            present = file.schema_arrow.names
            if missing := [name for name in ["uid", *columns] if name not in present]:
                raise InputError(f"{path} has no column {missing[0]}. The columns found: {', '.join(present)}")
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} does not read as Parquet: {first_line(error)}") from None


def _as_matrix(lists: pyarrow.Array, path: Place) -> NDArray[np.float32]:
    lengths = pyarrow.compute.list_value_length(lists).fill_null(0).to_numpy()
    if not lengths.all() or (lengths != lengths[0]).any():
        raise InputError(f"{path} must have a list of numbers of one length in every row of {_EMBEDDINGS}.")
    return np.asarray(lists.flatten().to_numpy(zero_copy_only=False), np.float32).reshape(len(lists), -1)


def _read_npz(parquet: Place, name: str) -> np.ndarray:
    path = parquet.with_name(f"{parquet.stem}.npz")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            matrix = arrays[name]
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{parquet.name} has no column {_EMBEDDINGS}, so {path} must hold {name}: {first_line(error)}. "
            "`clipmill embed` computes embeddings."
        ) from None
    with _opened(parquet, []) as file:
        if matrix.ndim != 2 or len(matrix) != file.metadata.num_rows:
            raise InputError(
                f"{path} has shape {matrix.shape}, but {parquet.name} has {file.metadata.num_rows:,} rows."
            )
    return matrix


class FaceTable:
    """Finds face boxes through a `--blur-metadata-map`. One Parquet file is held at a time."""

    def __init__(self, map_file: str) -> None:
        try:
            groups = json.loads(decode_text(place_of(map_file).read_bytes())).values()
            pairs = [(shard, group["parquet"]) for group in groups for shard in group["shards"]]
            base = os.path.dirname(map_file)
            self._parquets = {_resolve(shard, base): _resolve(parquet, base) for shard, parquet in pairs}
        except OSError as error:
            raise InputError(f"Cannot read {map_file}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{map_file} must be a JSON object whose values have `parquet` and `shards`.") from None
        # The map may have been made where the pool had another path. Rows are matched by uid, so no guess misleads.
        self._by_name = {os.path.basename(shard): parquet for shard, parquet in self._parquets.items()}
        self._read_boxes = functools.lru_cache(maxsize=1)(_read_boxes)

    @property
    def version(self) -> str:
        """Changes when a Parquet file does, so that boxes which were corrected make another job."""
        paths = sorted(set(self._parquets.values()))
        statuses = zip(paths, statuses_of(paths), strict=True)
        times = {path: status.modified_ns for path, status in statuses if isinstance(status, Status)}
        return repr([(os.path.basename(shard), times.get(path)) for shard, path in self._parquets.items()])

    def look_up(self, shard: str, uids: Uids) -> list[object]:
        """For each uid its list of boxes, or None if it has no row."""
        parquet = self._parquets.get(_resolve(shard, "")) or self._by_name.get(os.path.basename(shard))
        if not parquet:
            return [None] * len(uids)
        known, order, boxes = self._read_boxes(parquet)
        if not len(known):
            return [None] * len(uids)
        places = np.searchsorted(known, uids).clip(max=len(known) - 1)
        return pyarrow.chunked_array(boxes).take(pyarrow.array(order[places], mask=known[places] != uids)).to_pylist()


def _read_boxes(parquet: str) -> tuple[Uids, np.ndarray, list[pyarrow.Array]]:
    """The sorted uids, the row of each, and the column of boxes."""
    batches = list(read_batches(parquet, [FACE_FIELD]))
    uids = np.concatenate([np.empty(0, UID), *(own for own, _ in batches)])
    order = np.argsort(uids, kind="stable")
    return uids[order], order, [batch[FACE_FIELD] for _, batch in batches]


def _resolve(path: str, base: str) -> str:
    return str(place_of(path if is_url(path) or os.path.exists(path) else os.path.join(base, path)).resolve())
