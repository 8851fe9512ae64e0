"""Walking a matrix of logits in tiles, so that memory is linear in the batch."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Products with numbers below about exp(-87) are denormal, which stalls a CPU; exp(-60) is already nothing.
NEGLIGIBLE_LOG = -60.0


class Tile(NamedTuple):
    rows: slice
    columns: slice
    diagonal: int  # where, as an offset of `Tensor.diagonal`, the matching pairs are; it may miss the tile


def tile_side(device: torch.device) -> int:
    """A tile fits a CPU's cache. On a GPU it is as large as memory allows, so that most batches are one tile."""
    return gpu_tile_side(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else 1024


def gpu_tile_side(memory: int) -> int:
    """A tile of float32 logits takes at most a 64th of the memory: 18,000 x 18,000 in 80 GB."""
    return math.isqrt(memory // 64 // 4)


def tiles(queries: Tensor, keys: Tensor, first_match: int, side: int | None) -> Iterator[Tile]:
    """Query i matches key `first_match + i`."""
    side = side or tile_side(queries.device)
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
