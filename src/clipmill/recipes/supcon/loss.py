"""The supervised contrastive loss."""

import torch
from torch import Tensor

from clipmill.losses.by_rows import sum_over_rows


def supcon_loss(features: Tensor, groups: Tensor, temperature: float, rows: range) -> Tensor:
    """The share that falls to the anchors in `rows`. Samples are positives if their `groups` are equal."""

    def summed(own: slice) -> Tensor:
        places = torch.arange(len(features), device=features.device)
        is_self = places[own, None] == places
        positives = (groups[own, None] == groups) & ~is_self
        logits = features[own] @ features.T / temperature
        surprise = logits.masked_fill(is_self, -torch.inf).logsumexp(1, keepdim=True) - logits
        return ((surprise * positives).sum(1) / positives.sum(1).clamp(min=1)).sum()

    return sum_over_rows(summed, rows, len(features)) / len(features)
