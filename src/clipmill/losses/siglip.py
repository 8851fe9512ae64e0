"""SigLIP's pairwise sigmoid loss."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from clipmill.losses.dense import sigmoid_formula, wants_dense_losses
from clipmill.losses.tiles import NEGLIGIBLE_LOG, Tile, own_rows, pull_back, tiles
from clipmill.torch_private import Context


def siglip_loss(
    images: Tensor,
    texts: Tensor,
    scale: Tensor,
    bias: Tensor,
    rows: range | None = None,
    tile: int | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """The share of the batch's loss that falls to the images in `rows`, by default all of it.

    With `groups`, an id for each pair, every image matches every text of its group.
    """
    rows = range(len(images)) if rows is None else rows
    if wants_dense_losses.get():
        return sigmoid_formula(scale * images @ texts.T + bias, rows, groups)
    return _PairwiseSigmoid.apply(own_rows(images, rows), texts, scale, bias, rows.start, tile, groups) / len(images)


class _PairwiseSigmoid(torch.autograd.Function):
    """Each pair's term stands alone, so one walk over the tiles gives the gradients along with the loss."""

    @staticmethod
    def forward(
        ctx: Context,
        images: Tensor,
        texts: Tensor,
        scale: Tensor,
        bias: Tensor,
        first_match: int,
        side: int | None,
        groups: Tensor | None,
    ) -> Tensor:
        # Running totals: a list of small tensors would pin the freed tiles between them in the heap.
        loss, bias_gradient = (images.new_zeros((), dtype=torch.float64) for _ in range(2))

        def negate_matches(values: Tensor, tile: Tile) -> None:
            if groups is None:
                values.diagonal(tile.diagonal).neg_()
            else:
                own = groups[first_match : first_match + len(images), None]
                torch.where(own[tile.rows] == groups[tile.columns], -values, values, out=values)

        def logit_gradient(logits: Tensor, tile: Tile) -> Tensor:
            negate_matches(logits.add_(bias), tile)  # now a larger value is worse, for every pair
            loss.add_(F.softplus(logits.clamp_(min=NEGLIGIBLE_LOG)).sum())
            negate_matches(logits.sigmoid_(), tile)
            bias_gradient.add_(logits.sum())
            return logits

        gradients = pull_back(images, texts, scale, tiles(images, texts, first_match, side), logit_gradient)
        ctx.save_for_backward(*gradients, bias_gradient.to(bias.dtype))
        return loss.to(images.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * upstream for gradient in ctx.saved_tensors), None, None, None
