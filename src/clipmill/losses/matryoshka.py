"""Matryoshka representation learning (arXiv:2205.13147): a loss that also covers the embeddings' leading dimensions."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def truncated(vectors: Tensor, dims: int) -> Tensor:
    """From unit vectors to shorter unit vectors."""
    return vectors if dims == vectors.shape[1] else F.normalize(vectors[:, :dims], dim=-1)


def matryoshka_loss(
    loss: Callable[[Tensor, Tensor], Tensor], images: Tensor, texts: Tensor, dims: Sequence[int]
) -> Tensor:
    """The mean of `loss` over each of `dims` and the full width, so that it keeps the scale of the plain loss."""
    widths = sorted({*dims, images.shape[1]})
    losses = [loss(truncated(images, width), truncated(texts, width)) for width in widths]
    return losses[0] if len(losses) == 1 else torch.stack(losses).mean()
