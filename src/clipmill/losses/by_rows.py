"""Losses that are sums over anchors.

A few rows of logits are held at a time and recomputed in the backward pass, so memory is linear in the batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_LOGITS_AT_ONCE = 1 << 23


def sum_over_rows(summed: Callable[[slice], Tensor], rows: range, columns: int) -> Tensor:
    """`summed` gives the loss of some anchors, each of which has `columns` logits."""
    height = max(1, _LOGITS_AT_ONCE // columns)
    if len(rows) <= height:
        return summed(slice(rows.start, rows.stop))
    parts = (slice(top, min(top + height, rows.stop)) for top in rows[::height])
    return torch.stack([checkpoint(summed, own, use_reentrant=False, preserve_rng_state=False) for own in parts]).sum()
