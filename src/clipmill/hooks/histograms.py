"""Histograms of the weights and gradients that train."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from clipmill.engine.fsdp import whole_tensor
from clipmill.hooks.loggers import Histogram, LogMetrics

_BINS = 64


@dataclass(frozen=True)
class Histograms:
    """Watches updates, since a step's gradients are gone by the time that hooks run."""

    parameters: Mapping[str, Tensor]
    record: LogMetrics
    every: int
    is_main: bool

    @torch.no_grad()
    def __call__(self, step: int, loss_scale: Tensor | None) -> None:
        """On every rank, with the weights before the zero-based `step`, and its gradients before clipping."""
        if (step + 1) % self.every:
            return
        histograms = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                gradient = parameter.grad if loss_scale is None else whole_tensor(parameter.grad) / loss_scale
                for kind, values in (("weights", whole_tensor(parameter)), ("gradients", whole_tensor(gradient))):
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
