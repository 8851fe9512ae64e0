"""Gathering every rank's features for a joint loss, and returning their gradients to their owners."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from clipmill.contracts import Batch
from clipmill.distributed import World


class GatheredFeatures:
    """Features with the same row counts travel as the columns of one matrix, so that they share a collective.

    Each kind of integer has a matrix of its own, since float32 cannot tell large ids apart.
    """

    def __init__(self, own: Batch, row_counts: Mapping[str, tuple[int, ...]], world: World) -> None:
        self._own, self._world = own, world
        groups = defaultdict(list)
        for name, feature in own.items():
            groups[row_counts[name], "float" if feature.is_floating_point() else feature.dtype].append(name)
        self._matrices: list[tuple[Tensor, list[str]]] = []
        self.leaves: list[Tensor] = []  # the matrices that take a gradient
        self._layouts: list[tuple[list[str], tuple[int, ...]]] = []
        for (counts, kind), names in groups.items():
            columns = [own[name].reshape(len(own[name]), self._width(name)) for name in names]
            matrix = world.gather_rows(torch.cat(columns, dim=1), counts)
            if kind == "float":
                self.leaves.append(matrix.requires_grad_())
                self._layouts.append((names, counts))
            self._matrices.append((matrix, names))

    def features(self) -> Batch:
        """Of the whole global batch. Each call gives them with a new graph to the `leaves`."""
        return {name: part for matrix, names in self._matrices for name, part in self._split(matrix, names).items()}

    def own_gradients(self) -> Batch:
        """For this rank's rows, summed over all ranks' backward passes."""
        gradients: Batch = {}
        for leaf, (names, counts) in zip(self.leaves, self._layouts, strict=True):
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            gradients |= self._split(self._world.sum_own_rows(gradient, counts), names)
        return gradients

    def _width(self, name: str) -> int:
        return math.prod(self._own[name].shape[1:])

    def _split(self, matrix: Tensor, names: list[str]) -> Batch:
        parts = zip(names, matrix.split([self._width(name) for name in names], dim=1), strict=True)
        own = self._own
        return {name: part.reshape(len(part), *own[name].shape[1:]).to(own[name].dtype) for name, part in parts}
