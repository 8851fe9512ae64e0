"""Losses over regions. Each is a sum, so that the engine can divide it by a count over the global batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

_32_BITS = 0xFFFFFFFF


def cosine_distance(student: Tensor, teacher: Tensor) -> Tensor:
    """Of unit vectors."""
    return (1 - (student * teacher).sum(1)).sum()


def federated_classes(labels: Tensor, classes: int, fewest: int, seed: Tensor) -> Tensor:
    """A flag for each class: all that are among `labels`, and others drawn uniformly until there are `fewest`.

    Negative labels are padding. The draw is a hash, so the host need not wait to learn the seed.
    """
    numbers = torch.arange(classes, device=labels.device)
    is_present = torch.zeros(classes + 1, dtype=torch.bool, device=labels.device)
    is_present = is_present.index_fill(0, labels.flatten() + 1, True)[1:]
    turns = _hash(_hash(numbers) ^ _hash(seed)).masked_fill(is_present, -1)
    return is_present.index_fill(0, turns.topk(min(fewest, classes), largest=False).indices, True)


def federated_loss(logits: Tensor, labels: Tensor, is_chosen: Tensor) -> Tensor:
    """One-hot sigmoid cross-entropy over the chosen classes. Rows with a negative label are padding."""
    targets = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    each = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
    return torch.where(is_chosen & (labels >= 0)[:, None], each, 0).sum()


def divergence(student: Tensor, teacher: Tensor, is_counted: Tensor) -> Tensor:
    """KL(teacher || student) between the softmaxes of the logits' rows, over those that count."""
    each = F.kl_div(student.log_softmax(1), teacher.log_softmax(1), reduction="none", log_target=True).sum(1)
    return torch.where(is_counted, each, 0).sum()


def _hash(values: Tensor) -> Tensor:
    """One to one on 32 bits, so no two classes tie."""
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _32_BITS
    return values ^ (values >> 16)
