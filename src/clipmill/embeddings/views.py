"""The training views of a store: the layout of their rows, and the index that finds a sample's rows by its uid."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from clipmill.embeddings.store import Store
from clipmill.errors import InputError
from clipmill.options.data import Augmentation
from clipmill.parallel import map_in_threads
from clipmill.sources.records import Record
from clipmill.sources.sample_keys import picture_id
from clipmill.sources.uids import uid_of
from clipmill.storage.files import entries_of, publish, read_ranges, remove_unfinished, threads_for
from clipmill.storage.urls import Place
from clipmill.terminal import track

INDEX_HEADER = b"clipmill-views-1"
_ENTRIES_IN_MEMORY = 1 << 22
_KEY_BITS = 63


class View(NamedTuple):
    """What a model is shown of a sample."""

    uid: str
    picture: int
    number: int
    caption: str
    name: str  # of the sample, for errors

    @classmethod
    def of(cls, record: Record, number: int, caption: str) -> Self:
        return cls(uid_of(record), picture_id(record), number, caption, f"{record.key} in {record.origin}")

    @property
    def digest(self) -> int:
        described = f"{self.uid} {self.picture} {self.number} {self.caption}"
        return xxhash.xxh3_64_intdigest(described.encode(errors="surrogatepass"))


def index_key(uid: str, picture: int) -> int:
    return xxhash.xxh3_64_intdigest(uid.encode(), seed=picture) >> (64 - _KEY_BITS)


@dataclass(frozen=True)
class StoredViews:
    """Each Parquet file has a file of rows, with `count` of them for each of its own."""

    store: Store

    @classmethod
    def described_in(cls, folder: str) -> Self:
        """Reads only the store's description."""
        store = Store.find(folder)
        if not store or not cls(store).count:
            raise InputError(f"{folder} has no training views. Give a folder that `clipmill embed --views K` wrote.")
        return cls(store)

    def require_finished(self) -> None:
        if self.missing_parts() or not self.index_path.is_file():
            raise InputError(f"{self.folder} lacks files. Run the same `clipmill embed` command again to finish it.")
        if read_ranges(self.index_path, [(0, len(INDEX_HEADER))]) != [INDEX_HEADER]:
            raise InputError(
                f"{self.index_path} is damaged, or from a newer clipmill. Upgrade, or delete it and run the same "
                "`clipmill embed` command again."
            )

    @property
    def count(self) -> int:
        return int(str(self.store.info.data.options.get("views", 0)))

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation.model_validate(self.store.info.data.options.get("aug_cfg", {}))

    @property
    def width(self) -> int:
        return self.store.info.model.width or 0

    @cached_property
    def identity(self) -> str:
        """Of all that decides a view's row, besides the view. Stores of a pool and of its subset share it."""
        info = self.store.info
        facts = [info.model.digest, *(info.data.options.get(name) or None for name in ("aug_cfg", "blur_field"))]
        facts += [info.settings["precision"], info.settings["store_dtype"]]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def row_type(self) -> np.dtype[np.void]:
        number = np.dtype(str(self.store.info.settings["store_dtype"])).newbyteorder("<")
        return np.dtype([("view", "<u8"), ("checksum", "<u8"), ("embeddings", number, (2, self.width))])

    @property
    def folder(self) -> Place:
        return self.store.folder / "_views"

    @property
    def index_path(self) -> Place:
        return self.folder / "index"

    def path_of(self, part: int) -> Place:
        return self.folder / f"{part:08}.rows"

    def missing_parts(self) -> list[int]:
        present = {entry.name for entry in entries_of(self.folder)} if self.folder.is_dir() else set()
        return [part for part in range(self.store.part_count) if self.path_of(part).name not in present]

    def checksum(self, embeddings: NDArray[np.floating]) -> int:
        return xxhash.xxh3_64_intdigest(embeddings.tobytes(), seed=int(self.identity, 16))

    def encode(self, digests: Sequence[int], embeddings: NDArray[np.float32]) -> bytes:
        """`embeddings` has an image's and a caption's for each view."""
        rows = np.zeros(len(digests), self.row_type)
        rows["view"], rows["embeddings"] = np.array(digests, np.uint64), embeddings
        rows["checksum"] = np.array(list(map(self.checksum, rows["embeddings"])), np.uint64)
        return rows.tobytes()

    def begin(self) -> None:
        """Before a sweep, which goes by the Parquet files. The caller holds the store."""
        self.folder.mkdir(exist_ok=True)
        remove_unfinished(self.folder)
        unfinished = set(self.store.missing_parts())
        without_rows = set(self.missing_parts()) - unfinished
        if unfinished or without_rows:
            self.index_path.unlink(missing_ok=True)
        for part in without_rows:
            self.store.path_of(part).unlink()

    def finish(self) -> None:
        """Write the index. It is sorted in piles on the local disk, so that memory does not grow with the store."""
        if self.index_path.is_file():
            return
        pile_bits = (self.store.info.data.records // _ENTRIES_IN_MEMORY).bit_length()
        with tempfile.TemporaryDirectory(prefix="clipmill-") as scratch, publish(self.index_path) as index:
            piles = [Path(scratch, str(number)) for number in range(1 << pile_bits)]
            for entries in map(_sorted, self._entries()):
                starts = np.searchsorted(entries[:, 0] >> (_KEY_BITS - pile_bits), range(1, len(piles)))
                for pile, own in zip(piles, np.split(entries, starts), strict=True):
                    with pile.open("ab") as file:
                        file.write(own.tobytes())
            index.write(INDEX_HEADER)
            for pile in piles:
                index.write(_sorted(np.fromfile(pile, "<i8").reshape(-1, 2)).tobytes())

    def _entries(self) -> Iterator[NDArray[np.int64]]:
        """Each sample's key and place, for many parts at a time."""

        def of_part(part: int) -> NDArray[np.int64]:
            table = self.store.table(part, ["uid", "picture_id"])
            keys = np.fromiter(map(index_key, table["uid"].to_pylist(), table["picture_id"].to_pylist()), np.int64)
            return np.stack([keys, part * self.store.info.part_size + np.arange(len(keys))], axis=1).astype("<i8")

        parts, at_once = range(self.store.part_count), max(1, _ENTRIES_IN_MEMORY // self.store.info.part_size)
        for first in track(parts[::at_once], "indexing the views", len(parts[::at_once])):
            yield np.concatenate(
                list(map_in_threads(of_part, parts[first : first + at_once], threads_for(self.folder)))
            )


def _sorted(entries: NDArray[np.int64]) -> NDArray[np.int64]:
    return entries[np.argsort(entries[:, 0], kind="stable")]
