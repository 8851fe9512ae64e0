"""The pictures of a store that are nearest to one embedding."""

from dataclasses import dataclass

import numpy as np

from clipmill.curation.metadata import Metadata
from clipmill.curation.vector_file import Matrix, Rows, unit_rows
from clipmill.parallel import map_in_threads
from clipmill.storage.urls import Place
from clipmill.terminal import track


@dataclass(frozen=True)
class Hit:
    """A sample that `search` found."""

    key: str
    score: float  # the cosine of its image with the query
    uid: str
    caption: str | None
    source_path: str | None  # of its image, as its table or folder gave it


def nearest_pictures(metadata: Metadata, query: Matrix, count: int, threads: int) -> list[Hit]:
    """Best first, and in the store's order where they tie. It reads every embedding, and holds a few at a time."""

    def scores_of(path: Place) -> Matrix:
        parts = (unit_rows(rows.embeddings, str(path)) for rows in metadata.image_embeddings(path))
        # Unlike a BLAS product, this gives equal pictures equal scores wherever they are.
        return np.concatenate([query[:0], *(np.einsum("ij,j->i", part, query) for part in parts)])

    rows: Rows = np.empty(0, np.int64)
    scores, start = query[:0], 0
    for own in track(map_in_threads(scores_of, metadata.files, threads), "searching files", len(metadata.files)):
        rows, scores = np.append(rows, start + np.arange(len(own))), np.append(scores, own)
        best = np.argsort(-scores, kind="stable")[:count]
        rows, scores, start = rows[best], scores[best], start + len(own)
    found = zip(metadata.describe_rows(rows).to_pylist(), scores.tolist(), strict=True)
    return [Hit(row["key"], score, row["uid"], row["caption"], row["source_path"]) for row, score in found]
