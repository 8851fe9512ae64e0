"""What the small files beside a shard say of it: how many samples it has, and their uids."""

import contextlib
import io
import os
import re
import shlex
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import ClipmillError, first_line
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.index import ENTRY
from clipmill.shards.patterns import PIPE
from clipmill.shards.validation import read_counts, size_tables
from clipmill.storage.files import read_ranges, read_small
from clipmill.storage.urls import is_url, place_of
from clipmill.terminal import log

UNKNOWN = -1
_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)
_SMALL_TABLE_BYTES = 1 << 20  # is read in one request; of a larger one, only the columns are

CountReader = Callable[[str], int | None]


def file_of(shard: str) -> str | None:
    """The shard itself, or the one tar that a command names."""
    if not shard.startswith(PIPE):
        return shard
    with contextlib.suppress(ValueError):
        named = [word for word in shlex.split(shard.removeprefix(PIPE)) if _SUFFIX.search(word)]
        if len(named) == 1 and (named[0].startswith(("s3://", "http://", "https://")) or os.path.isfile(named[0])):
            return named[0]
    return None


def listed_counts(files: Sequence[str], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """By the folder's manifest, where the shard still has its size, or else by `sizes.json`."""
    catalog = ShardCatalog.from_manifests(files)
    counts = np.full(len(files), UNKNOWN)
    if catalog.layout_sets:
        counts = np.where((catalog.rows["size"] == sizes) & (sizes > 0), catalog.counts(lambda _: True), UNKNOWN)
    if len(rest := np.flatnonzero(counts == UNKNOWN).tolist()):
        stated = size_tables([files[place] for place in rest])
        counts[rest] = [stated.get(files[place].partition("?")[0], UNKNOWN) for place in rest]
    return counts


def count_in_stats(file: str) -> int | None:
    name = _beside(file, "_stats.json")
    return read_counts(place_of(name), read_small).get("successes") if name else None


def count_in_parquet(file: str) -> int | None:
    rows = _parquet_rows(file, "key")
    return None if rows is None else len(rows)


def uids_in_parquet(file: str) -> NDArray[np.void] | None:
    """As index entries without byte ranges."""
    if (texts := _parquet_rows(file, "uid")) is None:
        return None
    entries = np.zeros(len(texts), ENTRY)
    entries["has_uid"] = known = [isinstance(text, str) and _is_uid(text) is not None for text in texts]
    digits = "".join(str(text) for text, is_known in zip(texts, known, strict=True) if is_known)
    entries["uid"][entries["has_uid"]] = np.frombuffer(bytes.fromhex(digits), "S16")
    return entries


_is_uid = re.compile(r"[0-9a-fA-F]{32}").fullmatch


def _parquet_rows(file: str, column: str) -> list[object] | None:
    """img2dataset's table also has a row for each failed download."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (name := _beside(file, ".parquet")):
        return None
    try:
        [opening] = read_ranges(name, [(0, _SMALL_TABLE_BYTES)])
        with io.BytesIO(opening) if len(opening) < _SMALL_TABLE_BYTES else place_of(name).open("rb") as stored:
            table = pq.ParquetFile(stored)
            if column not in table.schema_arrow.names:
                return None
            wanted = [each for each in (column, "status") if each in table.schema_arrow.names]
            columns = table.read(wanted, use_threads=False).to_pydict()
    except FileNotFoundError:
        return None
    except (OSError, pa.ArrowException) as error:
        log.warning(f"{name} cannot be read ({first_line(error)}), and is ignored.")
        return None
    if "status" not in columns:
        return columns[column]
    return [value for value, status in zip(columns[column], columns["status"], strict=True) if status == "success"]


def _beside(file: str, ending: str) -> str | None:
    path = file.partition("?")[0] if is_url(file) else file
    return _SUFFIX.sub(ending, path) if _SUFFIX.search(path) else None


def reachable_files(shards: Sequence[str]) -> Sequence[str] | None:
    """The shards' files, unless they are commands that name none, or that have credentials which we lack."""
    if not shards[0].startswith(PIPE):
        return shards
    files = [file for file in map(file_of, shards) if file]
    with contextlib.suppress(OSError, ClipmillError):
        if len(set(files)) == len(shards) and place_of(files[0]).is_file():
            return files
    return None
