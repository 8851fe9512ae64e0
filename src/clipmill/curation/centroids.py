"""The image-based filter's search for nearest centroids, on a GPU if there is one."""

import pickle

import numpy as np
import torch
from numpy.typing import NDArray

from clipmill.curation.metadata import Metadata
from clipmill.errors import InputError, first_line
from clipmill.storage.files import on_disk
from clipmill.storage.urls import Place


class CentroidFilter:
    """Keeps an image if its nearest centroid, by inner product, is also nearest to one of the targets."""

    def __init__(self, centroids: str | None, targets: str | None, batch_size: int) -> None:
        if not centroids or not targets:
            raise InputError("An image-based filter needs --centroids, and --targets with the embeddings to stay near.")
        self._batch_size = batch_size
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._centroids = torch.tensor(_load_matrix(centroids), dtype=torch.float32, device=self._device)
        self._is_wanted = np.zeros(len(self._centroids), np.bool_)
        self._is_wanted[self._nearest(_load_matrix(targets), targets)] = True

    def __call__(self, metadata: Metadata, file: Place, kept: NDArray[np.bool_]) -> NDArray[np.bool_]:
        kept, start = kept.copy(), 0
        for _, _, embeddings in metadata.image_embeddings(file):
            own = kept[start : start + len(embeddings)]
            own[own.copy()] = self._is_wanted[self._nearest(embeddings[own], f"A batch of {file}")]
            start += len(embeddings)
        return kept

    def _nearest(self, embeddings: np.ndarray, origin: str) -> NDArray[np.int64]:
        shape = tuple(self._centroids.shape)
        if embeddings.shape[1:] != shape[1:]:
            raise InputError(f"{origin} has shape {embeddings.shape}, but the centroids {shape}.")
        nearest = np.empty(len(embeddings), np.int64)
        for start in range(0, len(embeddings), self._batch_size):
            rows = slice(start, start + self._batch_size)
            batch = torch.tensor(embeddings[rows], dtype=torch.float32, device=self._device)
            nearest[rows] = (batch @ self._centroids.T).argmax(dim=1).cpu().numpy()
        return nearest


def _load_matrix(path: str) -> np.ndarray:
    try:
        with on_disk(path) as file:
            if path.endswith(".npy"):
                matrix = np.load(file, mmap_mode="r", allow_pickle=False)
            else:
                matrix = torch.load(file, map_location="cpu", weights_only=True).float().numpy()
    except (OSError, ValueError, RuntimeError, AttributeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} must be a .npy or .pt file of one matrix: {first_line(error)}") from None
    if matrix.ndim != 2 or not len(matrix):
        raise InputError(f"{path} has shape {matrix.shape}; it needs one embedding a row.")
    return matrix
