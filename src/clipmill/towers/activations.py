"""Activation functions that keep less for the backward pass than the libraries' own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from clipmill.torch_private import Context

_SHARPNESS = 1.702


class _QuickGelu(torch.autograd.Function):
    """x * sigmoid(1.702 x) is silu(1.702 x) / 1.702, whose derivative is silu's own, in one kernel."""

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        sharpened = x * _SHARPNESS
        ctx.save_for_backward(sharpened)
        return F.silu(sharpened).mul_(1 / _SHARPNESS)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> Tensor:
        return torch.ops.aten.silu_backward(gradient, *ctx.saved_tensors)


def quick_gelu(x: Tensor) -> Tensor:
    return _QuickGelu.apply(x)
