"""CLIP's symmetric cross-entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from clipmill.losses.dense import softmax_formula, wants_dense_losses
from clipmill.losses.tiles import NEGLIGIBLE_LOG, Tile, logits_of, own_rows, pull_back, tile_side, tiles
from clipmill.torch_private import Context


def clip_loss(
    images: Tensor,
    texts: Tensor,
    scale: Tensor,
    rows: range | None = None,
    tile: int | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """The share of the batch's loss that falls to the pairs in `rows`, by default all of it.

    With `groups`, an id for each pair, the target is spread evenly over the pairs of one group.
    """
    rows = range(len(images)) if rows is None else rows
    if wants_dense_losses.get():
        return softmax_formula(scale * images @ texts.T, rows, groups)
    if images.is_cuda and groups is None and len(rows) * len(images) <= (tile or tile_side(images.device)) ** 2:
        return dense_clip_loss(images, texts, scale, rows)
    if len(rows) == len(images):
        total = _CrossEntropy.apply(images, texts, scale, 0, True, tile, groups)
    else:
        # A share needs its own rows and its own columns, which have next to no logits in common.
        total = _CrossEntropy.apply(own_rows(images, rows), texts, scale, rows.start, False, tile, groups)
        total = total + _CrossEntropy.apply(own_rows(texts, rows), images, scale, rows.start, False, tile, groups)
    return total / (2 * len(images))


def dense_clip_loss(images: Tensor, texts: Tensor, scale: Tensor, rows: range) -> Tensor:
    """For logits that are one tile on a GPU, where the fused softmax makes fewer passes over them than ours."""
    labels = torch.arange(rows.start, rows.stop, device=images.device)
    by_image = F.cross_entropy((scale * own_rows(images, rows)) @ texts.T, labels, reduction="sum")
    by_text = F.cross_entropy((scale * own_rows(texts, rows)) @ images.T, labels, reduction="sum")
    return (by_image + by_text) / (2 * len(images))


class _Targets:
    """Each query's share of its target for each key. Query i is in the group of key `first_match + i`."""

    def __init__(self, groups: Tensor, first_match: int, queries: Tensor) -> None:
        self._of_keys = groups
        self._of_queries = own = groups[first_match : first_match + len(queries), None].contiguous()
        ordered = groups.sort().values  # `unique` would wait for the device
        sizes = torch.searchsorted(ordered, own, right=True) - torch.searchsorted(ordered, own)
        self._shares = 1 / sizes.to(queries.dtype)

    def of(self, tile: Tile) -> Tensor:
        return torch.where(self._of_queries[tile.rows] == self._of_keys[tile.columns], self._shares[tile.rows], 0)


class _CrossEntropy(torch.autograd.Function):
    """The sum over queries, and with `symmetric` over keys too. Only the normalisers are kept for backward."""

    @staticmethod
    def forward(
        ctx: Context,
        queries: Tensor,
        keys: Tensor,
        scale: Tensor,
        first_match: int,
        symmetric: bool,
        side: int | None,
        groups: Tensor | None,
    ) -> Tensor:
        by_row = queries.new_full((len(queries),), -torch.inf)
        by_column = keys.new_full((len(keys),), -torch.inf)
        matches = torch.zeros_like(by_row)
        targets = None if groups is None else _Targets(groups, first_match, queries)
        for tile in tiles(queries, keys, first_match, side):
            logits = logits_of(queries, keys, scale, tile)
            if targets:
                matches[tile.rows] += targets.of(tile).mul_(logits).sum(1)
            else:
                diagonal = logits.diagonal(tile.diagonal)
                matches[tile.rows][max(0, -tile.diagonal) :][: len(diagonal)] = diagonal
            by_row[tile.rows] = torch.logaddexp(by_row[tile.rows], logits.logsumexp(1))
            if symmetric:
                by_column[tile.columns] = torch.logaddexp(by_column[tile.columns], logits.logsumexp(0))
        ctx.save_for_backward(queries, keys, scale, by_row, by_column)
        ctx.settings = first_match, symmetric, side, targets
        # The targets are symmetric, so the columns' matches have the same sum as the rows'.
        return (by_row - matches).sum() + ((by_column - matches).sum() if symmetric else 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, scale, by_row, by_column = ctx.saved_tensors
        first_match, symmetric, side, targets = ctx.settings

        def logit_gradient(logits: Tensor, tile: Tile) -> Tensor:
            gradient = (logits - by_row[tile.rows, None]).clamp_(min=NEGLIGIBLE_LOG).exp_()
            if symmetric:
                gradient += logits.sub_(by_column[tile.columns]).clamp_(min=NEGLIGIBLE_LOG).exp_()
            if targets:
                return gradient.sub_(targets.of(tile), alpha=2 if symmetric else 1)
            gradient.diagonal(tile.diagonal).sub_(2 if symmetric else 1)
            return gradient

        gradients = pull_back(queries, keys, scale, tiles(queries, keys, first_match, side), logit_gradient)
        return *(gradient.mul_(upstream) for gradient in gradients), None, None, None, None
