"""Low-rank adapters (LoRA), as parametrizations of the weights.

That reaches weights which are not modules, such as open_clip's fused projection, and works under the fast towers.
"""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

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


def add_adapters(block: nn.Module, rank: int, alpha: float) -> list[nn.Parameter]:
    """To a block's attention and MLP weights. Returns the new parameters."""
    added: list[nn.Parameter] = []
    for module in list(block.modules()):
        name = "weight" if isinstance(module, nn.Linear) else "in_proj_weight"
        if isinstance(weight := getattr(module, name, None), nn.Parameter):
            adapter = LowRank(weight, rank, alpha)
            parametrize.register_parametrization(module, name, adapter, unsafe=True)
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


def _adapted(weight: Tensor, up: Tensor, down: Tensor, scale: Tensor) -> Tensor:
    return weight + torch.mm(up * scale, down)
