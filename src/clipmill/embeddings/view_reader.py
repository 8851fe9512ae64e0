"""Finding the embeddings of training views. They go by uid, so the data may be filtered, mixed and ordered anew."""

import bisect
import mmap
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from clipmill.embeddings.views import INDEX_HEADER, StoredViews, View, index_key
from clipmill.errors import ClipmillError, InputError
from clipmill.storage.files import status_of
from clipmill.storage.node_cache import NodeCache, NoRoomError, name_for
from clipmill.storage.row_reader import Row, RowReader
from clipmill.storage.urls import Url


class ViewReader:
    """Each process maps the index into memory when it first reads."""

    def __init__(self, views: StoredViews, cache: NodeCache) -> None:
        self._views, self._cache = views, cache
        self._status = status_of(views.index_path)
        self._version = name_for(views.identity, self._status)  # the index is written anew whenever rows are
        self._rows = RowReader(views.row_type.itemsize, cache, self._version)

    def read(self, wanted: Sequence[View]) -> NDArray[np.floating]:
        """For each view, its image's embedding and its caption's. Raises `InputError` unless the store has it."""
        candidates = [self._candidates(view) for view in wanted]
        result = np.empty(len(wanted), self._views.row_type)
        pending = list(range(len(wanted)))
        while pending:  # more than once only where samples share their uid and picture
            result[pending] = self._checked([next(candidates[place]) for place in pending])
            found = result["view"].tolist()
            pending = [place for place in pending if found[place] != wanted[place].digest]
        return result["embeddings"].copy()

    def _candidates(self, view: View) -> Iterator[Row]:
        """The rows that may be the view's. Asking for one more raises the error."""
        views, info, (keys, places) = self._views, self._views.store.info, self._index
        key = index_key(view.uid, view.picture)
        first = entry = bisect.bisect_left(keys, key)
        while entry < len(keys) and keys[entry] == key:
            part, sample = divmod(int(places[entry]), info.part_size)
            yield Row(str(views.path_of(part)), sample * views.count + view.number)
            entry += 1
        if entry == first:
            raise InputError(
                f"{views.store.folder} has no embeddings of {view.name}. It was made from {info.data.records:,} "
                f"samples of {info.data.options['train_data']}. Train on those or on a part of them, with the same "
                "images, or embed this data."
            )
        raise InputError(
            f"The teacher in {views.store.folder} saw another caption of {view.name} than {view.caption[:80]!r}. "
            "Give `train` the caption flags that `embed` had, or embed again with these."
        )

    def _checked(self, rows: Sequence[Row]) -> NDArray[np.void]:
        row_type = self._views.row_type
        try:
            contents = self._rows.read(rows)
        except OSError as error:
            raise ClipmillError(
                f"Cannot read {error.filename}: {error.strerror}. Run the same command again when it is available."
            ) from None
        found = np.frombuffer(b"".join(each.ljust(row_type.itemsize) for each in contents), row_type)
        for row, checksum, embeddings in zip(rows, found["checksum"].tolist(), found["embeddings"], strict=True):
            if checksum != self._views.checksum(embeddings):
                raise InputError(
                    f"{row.file} is damaged, or was replaced while in use. Delete it, and run the same "
                    "`clipmill embed` command again."
                )
        return found

    @cached_property
    def _index(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The keys in ascending order, and their samples' places."""
        path = self._views.index_path
        if isinstance(path, Url):
            chunks = partial(path.service.chunks, path.text, like=self._status)
            try:
                file = self._cache.fetch(f"{name_for(path.text, self._version)}.index", self._status.size, chunks)
            except NoRoomError as error:
                raise InputError(
                    f"{self._cache.folder} cannot hold {path}: {error}. Raise --shard-cache-gb, or give another "
                    "--shard-cache."
                ) from None
        else:
            file = path.open("rb")
        with file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        count = (len(mapped) - len(INDEX_HEADER)) // 16
        entries = np.frombuffer(mapped, "<i8", 2 * count, len(INDEX_HEADER))
        return entries[::2], entries[1::2]
