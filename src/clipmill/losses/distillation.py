"""The cross-entropy of a student's softmax over a batch against its teachers'."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clipmill.losses.by_rows import sum_over_rows


class Embedded(NamedTuple):
    """A global batch, as one model sees it."""

    images: Tensor
    texts: Tensor
    scale: Tensor | float

    def logits(self, own: slice) -> Tensor:
        """Of some images against all texts, and below them of those pairs' texts against all images."""
        images, texts, scale = self
        return torch.cat([scale * images[own] @ texts.T, scale * texts[own] @ images.T])


def distillation_loss(student: Embedded, teachers: Sequence[Embedded], rows: range) -> Tensor:
    """The share of the pairs in `rows`, in both directions. The target is the mean of the teachers' softmaxes."""

    def summed(own: slice) -> Tensor:
        with torch.no_grad():
            targets = teachers[0].logits(own).softmax(1)
            for teacher in teachers[1:]:
                targets += teacher.logits(own).softmax(1)
        return -(targets * student.logits(own).log_softmax(1)).sum()

    batch_size = len(student.images)
    return sum_over_rows(summed, rows, batch_size) / (2 * batch_size * len(teachers))
