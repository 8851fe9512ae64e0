"""Finding vectors whose cosine reaches a threshold: among all pairs, or at scale within overlapping clusters."""

import math

import numpy as np
from numpy.typing import NDArray

from clipmill.curation.vector_file import Matrix, Rows, VectorFile
from clipmill.errors import InputError
from clipmill.terminal import log, progress

EXACT_ROWS = 30_000  # up to here, comparing all pairs takes seconds
FEW_TARGETS = 10_000  # comparing a pool with so many costs little more than clustering it
TILE = 1024
_ROUNDING = 2e-6  # the cosine of a vector with itself may be this far from 1
_SAMPLES_PER_CLUSTER, _ITERATIONS = 40, 6
_MOST_ROUNDS = 8


class Neighbours:
    """For each row of a file, the nearest row that could replace it. A row is dropped if that one is near enough."""

    def __init__(self, vectors: VectorFile, threshold: float, probes: int | None) -> None:
        """A vector joins its `probes` nearest clusters. With None, all pairs are compared."""
        self._vectors, self._probes = vectors, probes
        self._threshold = np.float32(min(threshold, 1 - _ROUNDING))
        self.match = np.full(vectors.count, -1, np.int64)
        self.cosine = np.full(vectors.count, -np.inf, np.float32)
        self.is_exact = True

    def is_dropped(self, rows: Rows) -> NDArray[np.bool_]:
        return self.cosine[rows] >= self._threshold

    def kept(self, rows: Rows) -> Rows:
        return rows[~self.is_dropped(rows)]

    def drop_near(self, rows: Rows, targets: Rows) -> None:
        """Drop the rows that are near one of the targets."""
        is_small = len(targets) <= FEW_TARGETS or len(rows) * len(targets) <= EXACT_ROWS**2
        is_target = np.zeros(self._vectors.count, np.bool_)
        is_target[targets] = True
        clusters = self._clusters(np.append(rows, targets), is_small)
        with progress("finding leaks", sum(int((~is_target[cluster]).sum()) for cluster in clusters)) as advance:
            for cluster in clusters:
                own_targets = cluster[is_target[cluster]]
                for tile in _tiles(cluster[~is_target[cluster]]):
                    if len(own_targets):
                        self._compare(self.kept(tile), own_targets)
                    advance(len(tile))

    def drop_duplicates(self, rows: Rows) -> None:
        """Go through the rows in this order, and drop each that is near one that was kept.

        A large group can span clusters and leave a survivor in each. So the rows that replaced others meet again.
        """
        meeting = rows
        for round_number in range(_MOST_ROUNDS):
            clusters = self._clusters(meeting, len(meeting) <= EXACT_ROWS)
            self._thin(clusters)
            if len(clusters) == 1 and not round_number:
                return
            if not self.is_dropped(meeting).any():
                return
            meets = np.zeros(self._vectors.count, np.bool_)
            meets[self._rematch(rows)] = True
            meets[self.match[rows[self.is_dropped(rows)]]] = True
            meeting = rows[meets[rows]]

    def count_missed(self, sample: Rows, others: Rows) -> int:
        """How many of the sample are near one of the others, by comparing with them all."""
        matrix, is_missed = self._vectors.read(sample), np.zeros(len(sample), np.bool_)
        with progress("checking a sample", len(others)) as advance:
            for tile in _tiles(others):
                cosines = matrix @ self._vectors.read(tile).T
                cosines[np.intersect1d(sample, tile, assume_unique=True, return_indices=True)[1:]] = -np.inf
                is_missed |= cosines.max(axis=1) >= self._threshold
                advance(len(tile))
        return int(is_missed.sum())

    def _clusters(self, rows: Rows, is_small: bool) -> list[Rows]:
        if is_small or self._probes is None:
            return [rows]
        self.is_exact = False
        return overlapping_clusters(self._vectors, rows, self._probes)

    def _thin(self, clusters: list[Rows]) -> None:
        """Rows are compared only with kept ones, so a group of a million copies takes linear time."""
        with progress("finding duplicates", sum(map(len, clusters))) as advance:
            for cluster in clusters:
                kept = cluster[:0]
                for tile in _tiles(cluster):
                    own = self.kept(tile)
                    kept = np.append(kept, self._thin_tile(own, self._compare(own, kept)))
                    advance(len(tile))

    def _thin_tile(self, rows: Rows, matrix: Matrix) -> Rows:
        rows, matrix = self.kept(rows), matrix[~self.is_dropped(rows)]
        if len(rows) < 2:
            return rows
        cosines = matrix @ matrix.T
        np.copyto(cosines, -np.inf, where=~np.tri(len(rows), k=-1, dtype=np.bool_))
        is_kept = np.ones(len(rows), np.bool_)
        for place in np.flatnonzero(cosines.max(axis=1) >= self._threshold):
            is_kept[place] = not (is_kept & (cosines[place] >= self._threshold)).any()
        cosines[:, ~is_kept] = -np.inf
        self._note(rows, rows, cosines)
        return rows[is_kept]

    def _compare(self, rows: Rows, others: Rows) -> Matrix:
        """Returns the rows' vectors."""
        matrix = self._vectors.read(rows)
        for tile in _tiles(others):
            if self.is_dropped(rows).all():
                break
            self._note(rows, tile, matrix @ self._vectors.read(tile).T)
        return matrix

    def _note(self, rows: Rows, others: Rows, cosines: Matrix) -> None:
        nearest = cosines.argmax(axis=1)
        best = cosines[np.arange(len(rows)), nearest]
        is_nearer = best > self.cosine[rows]
        self.match[rows[is_nearer]], self.cosine[rows[is_nearer]] = others[nearest[is_nearer]], best[is_nearer]

    def _rematch(self, rows: Rows) -> Rows:
        """A row whose match was dropped in another cluster gets that one's match. Returns those too far from it."""
        dropped = rows[self.is_dropped(rows)]
        orphans = moving = dropped[self.is_dropped(self.match[dropped])]
        while len(moving):
            self.match[moving] = self.match[self.match[moving]]
            moving = moving[self.is_dropped(self.match[moving])]
        for tile in _tiles(orphans):
            self.cosine[tile] = np.einsum("ij,ij->i", self._vectors.read(tile), self._vectors.read(self.match[tile]))
        return self.kept(orphans)


def overlapping_clusters(vectors: VectorFile, rows: Rows, probes: int) -> list[Rows]:
    """k-means clusters, which keep the rows' order. Each row is in several, so that a border seldom parts a pair."""
    try:
        import faiss
    except ImportError:
        raise InputError(
            f"Clustering {len(rows):,} images needs faiss. Install clipmill with the [dedupe] extra, or pass --exact."
        ) from None
    count = max(1, min(round(2 * math.sqrt(len(rows))), len(rows) // _SAMPLES_PER_CLUSTER))
    log.info(f"clustering {len(rows):,} images into {count:,} clusters")
    size = min(len(rows), count * _SAMPLES_PER_CLUSTER)
    sample = vectors.read(np.sort(np.random.default_rng(0).choice(rows, size, replace=False)))
    # Embeddings lie in a narrow cone, whose middle is near them all. Directions from there give more even clusters.
    mean = sample.mean(axis=0)
    kmeans = faiss.Kmeans(len(mean), count, niter=_ITERATIONS, spherical=True, min_points_per_centroid=1, seed=0)
    kmeans.train(sample - mean)
    del sample
    nearest = np.empty((len(rows), min(probes, count)), np.int32)
    with progress("assigning clusters", len(rows)) as advance:
        for places in _tiles(np.argsort(rows), 16 * TILE):  # in the file's order
            nearest[places] = kmeans.index.search(vectors.read(rows[places]) - mean, nearest.shape[1])[1]
            advance(len(places))
    members = rows[np.argsort(nearest.ravel(), kind="stable") // nearest.shape[1]]
    return np.split(members, np.bincount(nearest.ravel()).cumsum()[:-1])


def _tiles(rows: Rows, size: int | None = None) -> list[Rows]:
    size = size or TILE
    return [rows[start : start + size] for start in range(0, len(rows), size)]
