"""Low-rank adapters (LoRA), as parametrizations of the weights.

That reaches weights which are not modules, such as open_clip's fused projection, and works under the fast towers.
"""

import math
import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from clipmill.towers.normalize import in_compute_dtype
from clipmill.towers.tower import LibraryModule

_ADAPTED = re.compile(r"parametrizations\.(\w+)\.(original|0\.\w+)$")


class LowRank(nn.Module):
    scale: Tensor

    def __init__(self, weight: Tensor, rank: int, alpha: float) -> None:
        super().__init__()
        self.down = nn.Parameter(nn.init.kaiming_uniform_(weight.new_empty(rank, weight.shape[1]), a=math.sqrt(5)))
        self.up = nn.Parameter(weight.new_zeros(weight.shape[0], rank))
        self.register_buffer("scale", weight.new_tensor(alpha / rank))

    def forward(self, weight: Tensor) -> Tensor:
        return _adapted(weight, self.up, self.down, self.scale)


def linear(x: Tensor, module: nn.Module, name: str, bias: Tensor | None) -> Tensor:
    """With the weight `name` of a module. An adapter is applied to `x`, so the frozen matrix needs no gradient."""
    if not parametrize.is_parametrized(module, name):
        return F.linear(x, getattr(module, name), bias)
    parts: LibraryModule = module.get_submodule(f"parametrizations.{name}")
    adapter, rows = parts[0], in_compute_dtype(x).flatten(0, -2)
    frozen = F.linear(rows, parts.original, bias)
    up = (adapter.up * adapter.scale).to(frozen.dtype)
    return frozen.addmm_(F.linear(rows, adapter.down), up.T).unflatten(0, x.shape[:-1])


def add_adapters(block: nn.Module, rank: int, alpha: float) -> list[nn.Parameter]:
    """To a block's attention and MLP weights. Returns the new parameters."""
    added: list[nn.Parameter] = []
    for module in list(block.modules()):
        name = "weight" if isinstance(module, nn.Linear) else "in_proj_weight"
        if isinstance(weight := getattr(module, name, None), nn.Parameter):
            adapter = LowRank(weight, rank, alpha)
            is_plain = type(module) is nn.Linear
            parametrize.register_parametrization(module, name, adapter, unsafe=True)
            if is_plain:  # its class is now one that torch has made for this module alone
                type(module).forward = _adapted_forward
            added += adapter.parameters()
    return added


def stock_name(name: str) -> str:
    """Of the weight that an adapter's tensor belongs to; other names stay."""
    return _ADAPTED.sub(r"\1", name)


def merge_adapters(weights: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """From a state dict: the stock model's, and the tensors that were merged into it."""
    unmerged = {name: tensor for name, tensor in weights.items() if _ADAPTED.search(name)}
    merged = {name: tensor for name, tensor in weights.items() if name not in unmerged}
    for name in filter(lambda name: name.endswith(".original"), unmerged):
        parts = (unmerged[f"{name.removesuffix('original')}0.{part}"] for part in ("up", "down", "scale"))
        merged[stock_name(name)] = _adapted(unmerged[name], *parts)
    return merged, unmerged


def _adapted_forward(layer: LibraryModule, x: Tensor) -> Tensor:
    return linear(x, layer, "weight", layer.bias)


def _adapted(weight: Tensor, up: Tensor, down: Tensor, scale: Tensor) -> Tensor:
    return weight + torch.mm(up * scale, down)
