"""Walking a matrix of logits in tiles, so that memory is linear in the batch."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Products with numbers below about exp(-87) are denormal, which stalls a CPU; exp(-60) is already nothing.
NEGLIGIBLE_LOG = -60.0
Context = Any  # what autograd gives a custom function


class Tile(NamedTuple):
    rows: slice
    columns: slice
    diagonal: int  # where, as an offset of `Tensor.diagonal`, the matching pairs are; it may miss the tile


def tiles(queries: Tensor, keys: Tensor, first_match: int, side: int | None) -> Iterator[Tile]:
    """Query i matches key `first_match + i`. Tiles are sized for a CPU's cache, or to keep a GPU busy."""
    side = side or (1024 if queries.device.type == "cpu" else 4096)
    height = min(side, len(queries))
    width = side * side // height
    for top in range(0, len(queries), height):
        for left in range(0, len(keys), width):
            yield Tile(slice(top, top + height), slice(left, left + width), first_match + top - left)


def logits_of(queries: Tensor, keys: Tensor, scale: Tensor, tile: Tile) -> Tensor:
    return (queries[tile.rows] * scale) @ keys[tile.columns].T


def pull_back(
    queries: Tensor, keys: Tensor, scale: Tensor, walk: Iterator[Tile], logit_gradient: Callable[[Tensor, Tile], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of queries, keys and scale, given each tile's gradient with respect to its logits."""
    query_gradient, key_gradient = torch.zeros_like(queries), torch.zeros_like(keys)
    for tile in walk:
        gradient = logit_gradient(logits_of(queries, keys, scale, tile), tile)
        query_gradient[tile.rows].addmm_(gradient, keys[tile.columns])
        key_gradient[tile.columns].addmm_(gradient.T, queries[tile.rows])
    scale_gradient = (query_gradient * queries).sum()
    return query_gradient.mul_(scale), key_gradient.mul_(scale), scale_gradient


def own_rows(matrix: Tensor, rows: range) -> Tensor:
    # A slice of everything would still cost a copy of the gradient.
    return matrix if len(rows) == len(matrix) else matrix[rows.start : rows.stop]
