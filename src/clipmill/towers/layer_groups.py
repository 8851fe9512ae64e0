"""A tower's parameters from input to output, found by watching one pass, so that any library's model will do."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clipmill.options.base import RawOptions
from clipmill.towers.adapters import StockTower
from clipmill.towers.blocks import repeated_blocks
from clipmill.towers.tower import Side, evaluation_mode

_IMAGE_PREFIXES = ("visual", "vision_model")


class LayerGroups(NamedTuple):
    """Grouped as open_clip does: the stem, each block (the last with the final norm), then the projection."""

    groups: list[list[nn.Parameter]]
    blocks: list[nn.Module]  # those of groups[1:-1]

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.groups for parameter in group]


def layer_groups(model: nn.Module, towers: Mapping[Side, StockTower]) -> dict[Side, LayerGroups]:
    """A decoder of captions belongs to neither tower."""
    with evaluation_mode(model):
        layers = {side: _group(model, _in_order_of_use(tower)) for side, tower in towers.items()}
    placed = {parameter for each in layers.values() for parameter in each.parameters}
    for name, parameter in model.named_parameters():
        if parameter not in placed and not name.startswith(("logit_", "text_decoder.")):  # such as a mask token
            layers["image" if name.startswith(_IMAGE_PREFIXES) else "text"].groups[0].append(parameter)
    return layers


def is_norm(module: nn.Module) -> bool:
    return any("Norm" in kind.__name__ for kind in type(module).__mro__)


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: dict[nn.Parameter, None] = {}

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: RawOptions | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        # A look at a weight's shape or type is no use of it.
        if isinstance(result[0] if isinstance(result, tuple) and result else result, Tensor):
            for argument in (*args, *(kwargs or {}).values()):
                items = argument if isinstance(argument, list | tuple) else [argument]
                self.used |= dict.fromkeys(item for item in items if isinstance(item, nn.Parameter))
        return result


def _in_order_of_use(tower: StockTower) -> list[nn.Parameter]:
    batch = tower.example_batch(tower.collate, 1)
    with torch.no_grad(), _Watcher() as watcher:
        tower.encode(batch)
    return list(watcher.used)


def _group(model: nn.Module, used: list[nn.Parameter]) -> LayerGroups:
    block_of = {parameter: block for block in repeated_blocks(model) for parameter in block.parameters()}
    groups: list[list[nn.Parameter]] = [[]]
    blocks: list[nn.Module] = []
    loose = groups[0]
    for parameter in used:
        if (block := block_of.get(parameter)) is None:
            loose.append(parameter)
        elif block not in blocks:  # what lies between two blocks, such as downsampling, goes with the second
            groups.append([*(loose if blocks else ()), *block.parameters()])
            blocks.append(block)
            loose = []
    if not blocks:
        return LayerGroups([loose, []], [])
    in_norms = {p for module in model.modules() if is_norm(module) for p in module.parameters(recurse=False)}
    while loose and loose[0] in in_norms:
        groups[-1].append(loose.pop(0))
    return LayerGroups([*groups, loose], blocks)
