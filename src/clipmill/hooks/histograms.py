"""Histograms of the weights and gradients that train."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from clipmill.hooks.loggers import Histogram, Record

_BINS = 64


@dataclass(frozen=True)
class Histograms:
    """Watches updates, since a step's gradients are gone by the time that hooks run."""

    model: nn.Module
    record: Record
    every: int
    is_main: bool

    @torch.no_grad()
    def __call__(self, step: int, loss_scale: Tensor | None) -> None:
        """On every rank, with the weights before the zero-based `step`, and its gradients before clipping."""
        if (step + 1) % self.every:
            return
        histograms = {}
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                gradient = parameter.grad if loss_scale is None else _whole(parameter.grad) / loss_scale
                for kind, values in (("weights", _whole(parameter)), ("gradients", _whole(gradient))):
                    histograms[f"{kind}/{name}"] = histogram_of(values) if self.is_main else None
        self.record(step + 1, {name: histogram for name, histogram in histograms.items() if histogram})


def histogram_of(values: Tensor) -> Histogram | None:
    """Of the finite values, if there are any."""
    values = values[values.isfinite()].double()
    if not len(values):
        return None
    low, high = (float(bound) for bound in values.aminmax())
    width = (high - low) / _BINS or 1e-6 * max(1.0, abs(low))
    counts = ((values - low) / width).long().clamp_(max=_BINS - 1).bincount(minlength=_BINS)
    edges = [low + width * number for number in range(_BINS + 1)]
    return Histogram(counts.tolist(), edges, low, high, float(values.sum()), float(values.square().sum()))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
