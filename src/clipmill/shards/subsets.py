"""DataComp's subset files: lists of 128-bit uids, in which one that is listed k times counts k times.

A subset can be larger than memory, so working copies are mapped from unnamed files in a scratch folder.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import InputError, first_line
from clipmill.storage.files import on_disk, publish
from clipmill.storage.urls import Place

# A uid is held as its 16 bytes, which sort as its hexadecimal digits do.
UID = np.dtype("S16")
STORED_UID = np.dtype("<u8,<u8")
CHUNK = 1 << 20
_TEXT = bytes(range(32, 127)) + b"\t\r\n"

Uids = NDArray[np.bytes_]
T = TypeVar("T", bound=np.generic)


def read_subset(path: str) -> Iterator[Uids]:
    """The file's uids as they are listed, a chunk at a time."""
    for chunk in chunks(_map_subset(path)):
        if chunk.dtype.kind in "SU":
            yield from_hex(chunk.astype(str).tolist(), path)
        else:
            halves = np.column_stack([chunk[name] for name in chunk.dtype.names]) if chunk.dtype.names else chunk
            yield np.ascontiguousarray(halves, ">u8").view(UID).ravel()


def save_subset(path: Place, uids: Uids) -> None:
    with publish(path) as file:
        header = {"descr": STORED_UID.descr, "fortran_order": False, "shape": (len(uids),)}
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks(uids):
            file.write(chunk.view(">u8").astype("<u8").tobytes())


def scratch_beside(output: Place) -> Path:
    """The output's own folder, which is made, or TMPDIR for a bucket."""
    scratch = output.parent if isinstance(output, Path) else Path(tempfile.gettempdir())
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch


def from_hex(texts: list[str], origin: str) -> Uids:
    try:
        data = bytes.fromhex("".join(texts))
        if len(data) == 16 * len(texts) and set(map(len, texts)) <= {32}:
            return np.frombuffer(data, UID)
    except (TypeError, ValueError):
        pass
    wrong = next(
        text for text in texts if not isinstance(text, str) or len(text) != 32 or text.strip("0123456789abcdefABCDEF")
    )
    raise InputError(f"{origin} has the uid {str(wrong)[:40]!r}, which is not 32 hexadecimal digits.")


def to_hex(uids: Uids) -> list[str]:
    digits = uids.tobytes().hex()
    return [digits[start : start + 32] for start in range(0, len(digits), 32)]


def chunks(array: NDArray[T]) -> Iterator[NDArray[T]]:
    return (array[start : start + CHUNK] for start in range(0, len(array), CHUNK))


def concatenate_on_disk(parts: Iterable[NDArray[np.generic]], dtype: np.dtype[T], scratch: Path) -> NDArray[T]:
    """The result is memory-mapped from a file without a name."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        file.writelines(np.asarray(part, dtype).tobytes() for part in parts)
        file.flush()
        return np.asarray(np.memmap(file, dtype)) if file.tell() else np.empty(0, dtype)


def sorted_uids(parts: Iterable[Uids], scratch: Path) -> Uids:
    uids = concatenate_on_disk(parts, UID, scratch)
    if any((a > b).any() for a, b in zip(chunks(uids[:-1]), chunks(uids[1:]), strict=True)):
        uids.sort()
    return uids


class Lookup(NamedTuple):
    """Those of a shard's entries whose uids are in the subset."""

    entries: int  # how many the shard has
    places: NDArray[np.int64]  # in the shard
    starts: NDArray[np.int64]  # in the subset
    copies: NDArray[np.int64]


class SubsetMatcher:
    """Finds a subset's uids in the index entries of one shard after another."""

    def __init__(self, path: str, scratch: Path) -> None:
        self.uids = sorted_uids(read_subset(path), scratch)
        if not len(self.uids):
            raise InputError(f"The subset {path} is empty.")
        self._found = concatenate_on_disk(
            (np.zeros(len(chunk)) for chunk in chunks(self.uids)), np.dtype(bool), scratch
        )

    def copies(self, entries: NDArray[np.void]) -> NDArray[np.int64]:
        """How often each entry is wanted. Of several samples with one uid, only the first is."""
        return self.claim(self.look_up(entries))

    def look_up(self, entries: NDArray[np.void]) -> Lookup:
        """The slow part, which changes nothing, and so may run in any process."""
        known = np.flatnonzero(entries["has_uid"])
        uids, firsts = np.unique(entries["uid"][known], return_index=True)
        starts, ends = np.searchsorted(self.uids, uids, "left"), np.searchsorted(self.uids, uids, "right")
        listed = ends > starts
        return Lookup(len(entries), known[firsts[listed]], starts[listed], (ends - starts)[listed])

    def claim(self, lookup: Lookup) -> NDArray[np.int64]:
        copies, is_first = np.zeros(lookup.entries, np.int64), ~self._found[lookup.starts]
        self._found[lookup.starts] = True
        copies[lookup.places[is_first]] = lookup.copies[is_first]
        return copies

    def write_missing(self, path: Path) -> int:
        """List the uids that no entry had, one a line, and count them."""
        count = 0
        with publish(path) as file:
            previous = None
            for uids, found in zip(chunks(self.uids), chunks(self._found), strict=True):
                is_first_copy = np.concatenate([[uids[0] != previous], uids[1:] != uids[:-1]])
                missing, previous = to_hex(uids[is_first_copy & ~found]), uids[-1]
                file.writelines(f"{uid}\n".encode() for uid in missing)
                count += len(missing)
        return count


def _map_subset(path: str) -> np.ndarray:
    cure = "A subset is a .npy file of dtype u8,u8, as `clipmill filter` writes."
    try:
        with on_disk(path) as local, open(local, "rb") as file:
            opening, size = file.read(256), os.fstat(file.fileno()).st_size
            if opening.startswith(b"\x93NUMPY"):
                array = np.load(local, mmap_mode="r", allow_pickle=False)
            elif size % 16 or path.endswith((".npy", ".npz", ".pt")) or (size and not opening.translate(None, _TEXT)):
                raise InputError(f"{path} is neither a .npy file nor 16 bytes for each uid. {cure}")
            else:
                return np.memmap(local, STORED_UID, "r") if size else np.empty(0, STORED_UID)
    except OSError as error:
        raise InputError(f"Cannot read the subset {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} does not load: {first_line(error)}. {cure}") from None
    fields = [field[0].str[1:] for field in (array.dtype.fields or {}).values()]
    as_pairs = array.ndim == 1 and fields == ["u8", "u8"]
    as_columns = array.shape[1:] == (2,) and array.dtype.str[1:] == "u8"
    if not (as_pairs or as_columns or (array.ndim == 1 and array.dtype.kind in "SU")):
        raise InputError(f"{path} holds {array.dtype} of shape {array.shape}. {cure}")
    return array
