"""DataComp's Parquet metadata."""

import functools
import json
import os
from collections.abc import Iterator

import numpy as np
import pyarrow
import pyarrow.parquet

from clipmill.errors import InputError, first_line
from clipmill.images.blur import FACE_FIELD
from clipmill.shards.subsets import UID, Uids, from_hex
from clipmill.storage.files import statuses_of
from clipmill.storage.service import Status
from clipmill.storage.urls import Place, is_url, place_of
from clipmill.text_files import decode_text


def read_batches(path: str | Place, columns: list[str]) -> Iterator[tuple[Uids, pyarrow.RecordBatch]]:
    """The uids and those columns, some rows at a time."""
    try:
        with place_of(path).open("rb") as stored, pyarrow.parquet.ParquetFile(stored) as file:
            present = file.schema_arrow.names
            if missing := [name for name in ["uid", *columns] if name not in present]:
                raise InputError(f"{path} has no column {missing[0]}. The columns found: {', '.join(present)}")
            for batch in file.iter_batches(1 << 16, columns=["uid", *columns], use_threads=False):
                yield from_hex(batch["uid"].to_pylist(), str(path)), batch
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} does not read as Parquet: {first_line(error)}") from None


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
