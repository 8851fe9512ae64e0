"""The contrastive losses as their papers write them. `clipmill doctor` compares the tiled ones with these."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

wants_dense_losses = ContextVar("wants_dense_losses", default=False)


@contextmanager
def dense_losses() -> Iterator[None]:
    """Within this, `clip_loss` and `siglip_loss` use the formulas below."""
    token = wants_dense_losses.set(True)
    try:
        yield
    finally:
        wants_dense_losses.reset(token)


def softmax_formula(logits: Tensor, rows: range, groups: Tensor | None) -> Tensor:
    matches = _matches(logits, groups)
    targets = matches / matches.sum(1, keepdim=True)
    each = F.cross_entropy(logits, targets, reduction="none") + F.cross_entropy(logits.T, targets, reduction="none")
    return each[rows.start : rows.stop].sum() / (2 * len(logits))


def sigmoid_formula(logits: Tensor, rows: range, groups: Tensor | None) -> Tensor:
    return -F.logsigmoid((2 * _matches(logits, groups) - 1) * logits)[rows.start : rows.stop].sum() / len(logits)


def _matches(logits: Tensor, groups: Tensor | None) -> Tensor:
    groups = torch.arange(len(logits), device=logits.device) if groups is None else groups
    return (groups[:, None] == groups).to(logits.dtype)
