"""The manifest of a folder that `pack` or `reshard` wrote. It is written last, so it also says: complete.

It is JSON with one shard a line, so that a million shards can be read in pieces, into columns.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO, NamedTuple, overload

import numpy as np
import xxhash
from numpy.typing import NDArray

from clipmill.errors import InputError
from clipmill.gc_pause import gc_paused
from clipmill.shards.layouts import Layout, distinct_layout_sets
from clipmill.storage.files import open_stream, publish, status_of
from clipmill.storage.urls import Place, is_url

NAME = "manifest.json"
WORK_FOLDER = ".clipmill-unfinished"
FORMAT_VERSION = 1
# Past this many shards a manifest is trusted, and its folder is not searched for others.
MANY_SHARDS = 100_000
_ROW = np.dtype([("samples", "u4"), ("bytes", "i8"), ("xxh3_128", "V16"), ("digest", "V16"), ("layouts", "i4")])
_ROWS_BEGIN, _ROWS_END = b'"shards": [\n', b"]}"
_JsonRows = list[list[str | int]]


class ShardFacts(NamedTuple):
    name: str
    samples: int
    bytes: int
    xxh3_128: str
    digest: str  # the index's
    layouts: Sequence[Layout]


@dataclass(frozen=True, eq=False)
class Paths(Sequence[str]):
    """Files of one folder, in a tenth of the memory of a list."""

    prefix: str
    names: NDArray[np.bytes_]

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, place: int) -> str: ...
    @overload
    def __getitem__(self, place: slice) -> "Paths": ...
    def __getitem__(self, place: int | slice) -> "str | Paths":
        if isinstance(place, slice):
            return Paths(self.prefix, self.names[place])
        return self.prefix + os.fsdecode(self.names[place])


@dataclass(frozen=True)
class Manifest:
    job: str  # a hash of the input and the options
    paths: Paths
    rows: NDArray[np.void]  # one for each path
    layouts: list[tuple[Layout, ...]]  # which the rows refer to by number
    written_ns: int

    @property
    def samples(self) -> int:
        return int(self.rows["samples"].sum(dtype=np.int64))


class ManifestCache(dict[Place, Manifest | None]):
    """By folder, each read once."""

    def __missing__(self, folder: Place) -> Manifest | None:
        return self.setdefault(folder, read_manifest(folder))


def write_manifest(folder: Place, job: str, shards: Sequence[ShardFacts]) -> None:
    layout_sets, numbers = distinct_layout_sets(shard.layouts for shard in shards)
    layouts = [list(map(asdict, each)) for each in layout_sets]
    samples = sum(shard.samples for shard in shards)
    fields = {"job": job, "samples": samples, "layouts": layouts, "columns": ShardFacts._fields}
    head = json.dumps({"clipmill_manifest": FORMAT_VERSION} | fields)
    with publish(folder / NAME) as file:
        file.write(f"{head[:-1]}, ".encode() + _ROWS_BEGIN)
        for place, (shard, number) in enumerate(zip(shards, numbers, strict=True), start=1):
            ending = ",\n" if place < len(shards) else "\n"
            file.write((json.dumps([*shard[:-1], number]) + ending).encode())
        file.write(_ROWS_END + b"\n")


def has_manifest(folder: Place) -> bool:
    """False too if the file of that name is another program's."""
    try:
        with (folder / NAME).open("rb") as file:
            return b'"clipmill_manifest"' in file.read(4096)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
    except (PermissionError, InputError):
        if is_url(folder):  # what a reader may not list, or cannot have in part, may well not exist
            return False
        raise


def read_manifest(folder: Place) -> Manifest | None:
    if not has_manifest(folder):
        return None
    try:
        written_ns = status_of(folder / NAME).modified_ns
        with open_stream(folder / NAME) as file, gc_paused():
            head, pieces = _split(file)
            if head["clipmill_manifest"] > FORMAT_VERSION:
                raise InputError(f"{folder / NAME} was written by a newer clipmill. Upgrade to read it.")
            paths, rows = _columns(pieces, f"{folder}/")
        layouts = [tuple(map(Layout.from_json, each)) for each in head["layouts"]]
        if not 0 <= rows["layouts"].min() <= rows["layouts"].max() < len(layouts):
            raise ValueError
        return Manifest(head["job"], paths, rows, layouts, written_ns)
    except (ValueError, KeyError, TypeError, IndexError, OverflowError):
        raise InputError(f"{folder / NAME} is damaged. Restore it, or delete it to use the shards unchecked.") from None


def checksum_of(path: str | Place) -> str:
    with open_stream(path) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _split(file: BinaryIO) -> tuple[dict[str, Any], Iterable[_JsonRows]]:
    """The other fields, and the shards a piece at a time."""
    opening = file.readline()
    if not opening.endswith(_ROWS_BEGIN):  # laid out anew by another program
        whole = json.loads(opening + file.read())
        return whole, [whole["shards"]]

    def pieces() -> Iterator[_JsonRows]:
        while not (text := (file.read(1 << 20) + file.readline()).rstrip()).endswith(_ROWS_END):
            if not text:
                raise ValueError
            yield json.loads(b"[" + text.removesuffix(b",") + b"]")
        yield json.loads(b"[" + text[:-1])

    return json.loads(opening + _ROWS_END), pieces()


def _columns(pieces: Iterable[_JsonRows], prefix: str) -> tuple[Paths, NDArray[np.void]]:
    all_names, all_rows = [], bytearray()
    for piece in filter(None, pieces):
        rows = np.empty(len(piece), _ROW)
        names, rows["samples"], rows["bytes"], checksums, digests, rows["layouts"] = zip(*piece, strict=True)
        rows["xxh3_128"] = np.frombuffer(bytes.fromhex("".join(checksums)), "V16")
        rows["digest"] = np.frombuffer(bytes.fromhex("".join(digests)), "V16")
        all_names.append(np.array(os.fsencode("/".join(names)).split(b"/")))
        all_rows += rows.tobytes()
        if len(all_names[-1]) != len(names):  # one would lead out of the folder
            raise ValueError
    return Paths(prefix, np.concatenate(all_names)), np.frombuffer(all_rows, _ROW)
