"""A store: Parquet files with a row for each sample, in the data's order, and a file that says where they came from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray
from pydantic import BaseModel, JsonValue, ValidationError

from clipmill.embeddings.source import StoredData, open_source
from clipmill.errors import InputError, first_line
from clipmill.options.data import ReadOptions
from clipmill.sources.records import Alone, Source
from clipmill.storage.files import entries_of
from clipmill.storage.urls import Place, place_of

VERSION = 1
INFO_FILE = "_store.json"  # pandas and DuckDB pass over names that start with an underscore
ROWS_IN_A_GROUP = 1024
StoreKind = Literal["embeddings", "captions"]
_COMMANDS = {"embeddings": "embed", "captions": "caption"}


class StoredModel(BaseModel):
    """The model that wrote a store."""

    digest: str  # of its weights, architecture and preprocessing
    options: dict[str, JsonValue]  # of `ModelOptions`. A run is named by its checkpoint
    ema: bool = False
    width: int | None = None
    logit_scale: float | None = None  # the factor, not its logarithm
    logit_bias: float | None = None


class StoreInfo(BaseModel):
    version: int = VERSION
    kind: StoreKind
    part_size: int  # file n covers the records from n times this
    data: StoredData
    model: StoredModel
    settings: dict[str, JsonValue] = {}  # other options that decide the rows


@dataclass(frozen=True)
class Store:
    folder: Place
    info: StoreInfo

    @classmethod
    def find(cls, folder: str | Place) -> Self | None:
        """None if the folder is not a store. It may be unfinished."""
        path = place_of(folder) / INFO_FILE
        if not path.is_file():
            return None
        try:
            if _Versioned.model_validate_json(text := path.read_bytes()).version > VERSION:
                raise InputError(f"{folder} was written by a newer clipmill. Upgrade to read it.")
            return cls(place_of(folder), StoreInfo.model_validate_json(text))
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {error.errors()[0]['msg']}. Make the store again.") from None

    @classmethod
    def open(cls, folder: str | Place, kind: StoreKind = "embeddings") -> Self:
        """Refuses a store that is unfinished."""
        store = cls.find(folder)
        if store is None or store.info.kind != kind:
            raise InputError(
                f"{folder} is not a store of {kind}. Give a folder that `clipmill {_COMMANDS[kind]}` wrote."
            )
        if missing := store.missing_parts():
            raise InputError(
                f"{folder} lacks {len(missing):,} of its {store.part_count:,} files. "
                f"Run the same `clipmill {_COMMANDS[kind]}` command again to finish it."
            )
        return store

    @property
    def part_count(self) -> int:
        return -(-self.info.data.records // self.info.part_size)

    def records_of(self, part: int) -> range:
        """The part has a row for each of these that could be read."""
        size = self.info.part_size
        return range(self.info.data.records)[part * size : (part + 1) * size]

    def path_of(self, part: int) -> Place:
        return self.folder / f"{part:08}.parquet"

    def missing_parts(self) -> list[int]:
        present = {entry.name for entry in entries_of(self.folder)}
        return [part for part in range(self.part_count) if self.path_of(part).name not in present]

    def batches(self, columns: Sequence[str], parts: Sequence[int] | None = None) -> Iterator[pyarrow.RecordBatch]:
        """The rows in order, some at a time."""
        for part in range(self.part_count) if parts is None else parts:
            with self._opened(part) as file:
                for group in range(file.num_row_groups):
                    yield from file.read_row_group(group, list(columns), use_threads=False).to_batches()

    def table(self, part: int, columns: Sequence[str]) -> pyarrow.Table:
        with self._opened(part) as file:
            return file.read(list(columns), use_threads=False)

    def vectors(self, batch: pyarrow.RecordBatch | pyarrow.Table, column: str) -> NDArray[np.float32]:
        """A column of embeddings as a matrix. A sample without a caption has zeros for its text."""
        lists = pyarrow.chunked_array(batch[column]).combine_chunks()
        matrix = np.zeros((len(lists), self.info.model.width or 0), np.float32)
        present = lists.is_valid().to_numpy(zero_copy_only=False)
        matrix[present] = lists.flatten().to_numpy().reshape(-1, matrix.shape[1])
        return matrix

    def open_source(self, data: str | None = None) -> Source:
        """The samples that the `record` column numbers. `data` says where they are, if they have moved."""
        stored = self.info.data
        options = ReadOptions.model_validate(stored.options | ({"train_data": data} if data else {}))
        source, _ = open_source(options, Alone(), needs_captions=stored.needs_captions)
        if source.fingerprint != stored.fingerprint:
            raise InputError(f"{options.train_data} is not the data that {self.folder} was made from. Embed it again.")
        return source

    @contextmanager
    def _opened(self, part: int) -> Iterator[pyarrow.parquet.ParquetFile]:
        path = self.path_of(part)
        try:
            with path.open("rb") as stored, pyarrow.parquet.ParquetFile(stored) as file:
                yield file
        except (pyarrow.ArrowException, OSError) as error:
            cure = f"Delete it, and run the same `clipmill {_COMMANDS[self.info.kind]}` command again"
            raise InputError(f"{path} does not read as Parquet: {first_line(error)}. {cure}.") from None


class _Versioned(BaseModel):
    version: int
