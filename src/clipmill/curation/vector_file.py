"""Unit vectors in a scratch file, so that a pool's embeddings need not fit in memory."""

from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import InputError
from clipmill.storage.disk import read_open_ranges

Rows = NDArray[np.int64]
Matrix = NDArray[np.float32]


class VectorFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._width = 0
        self.count = 0

    def append(self, embeddings: Matrix, origin: str) -> None:
        self._width = self._width or embeddings.shape[1]
        if embeddings.shape[1] != self._width:
            raise InputError(
                f"{origin} has embeddings of width {embeddings.shape[1]}, and the others have {self._width}. "
                "Embed all the data with one model."
            )
        self._file.write(unit_rows(embeddings, origin).data)
        self._file.flush()
        self.count += len(embeddings)

    def read(self, rows: Rows) -> Matrix:
        """Consecutive rows take one read."""
        size, breaks = 4 * self._width, np.flatnonzero(np.diff(rows) != 1)
        starts, ends = np.append(rows[:1], rows[breaks + 1]), np.append(rows[breaks], rows[-1:]) + 1
        ranges = zip((size * starts).tolist(), (size * ends).tolist(), strict=True)
        data = b"".join(read_open_ranges(self._file.fileno(), ranges))
        return np.frombuffer(data, np.float32).reshape(len(rows), self._width)


def unit_rows(embeddings: Matrix, origin: str) -> Matrix:
    lengths = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings))
    if not (np.isfinite(lengths).all() and lengths.all()):
        raise InputError(f"{origin} has an image embedding that is zero or not finite. Embed the data again.")
    return np.divide(embeddings, lengths[:, None], order="C")
