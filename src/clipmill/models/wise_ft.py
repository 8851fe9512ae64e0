"""Mixing trained weights with the ones that they started from (WiSE-FT)."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from clipmill.towers.lora import merge_adapters
from clipmill.towers.tower import ClipModel


def set_to_blend(model: nn.Module, start: Mapping[str, Tensor], trained: Mapping[str, Tensor], alpha: float) -> None:
    """`alpha` of the trained weights, and the rest from the starting ones. Counters are copied."""
    for name, tensor in model.state_dict().items():
        own = trained[name].to(tensor.device)
        tensor.copy_(start[name].to(tensor.device).lerp(own, alpha) if tensor.is_floating_point() else own)


@dataclass(frozen=True)
class Blender:
    """Makes a blended copy of a model in training, which stays as it is."""

    start: ClipModel  # on the CPU
    alpha: float

    def __call__(self, trained: nn.Module) -> ClipModel:
        blend = copy.deepcopy(self.start).to(next(trained.parameters()).device)
        set_to_blend(blend, blend.state_dict(), merge_adapters(trained.state_dict())[0], self.alpha)
        return blend
