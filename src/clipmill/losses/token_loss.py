"""Cross-entropy over a vocabulary, in chunks, so that the logits of a whole batch are never held."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from clipmill.contracts import Batch

_LOGITS_AT_ONCE = 1 << 25


def usual_chunk(vocabulary_size: int) -> int:
    return max(1, _LOGITS_AT_ONCE // vocabulary_size)


def token_losses(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    targets: Tensor,
    chunk: int,
    *,
    smoothing: float = 0.0,
    z_weight: float = 0.0,
    weight: float = 1.0,
) -> Tensor:
    """For each row of `states`: `weight` times its cross-entropy, plus `z_weight` times its squared log-sum-exp."""

    def losses(states: Tensor, targets: Tensor) -> Tensor:
        logits = head(states)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        entropies = weight * F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return entropies + z_weight * logits.logsumexp(1).square() if z_weight else entropies

    *earlier, last = zip(states.split(chunk), targets.split(chunk), strict=True)
    # The backward pass starts with the last chunk, so that one's logits may as well stay.
    recomputed = [checkpoint(losses, *part, use_reentrant=False) for part in earlier]
    return torch.cat([*recomputed, losses(*last)])


def next_tokens(targets: Tensor, is_real: Tensor) -> Batch:
    """Worked out in the loader, so that no shape in a step depends on values on the device."""
    return {"targets": targets[is_real], "places": is_real.flatten().nonzero()[:, 0]}
