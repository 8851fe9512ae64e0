"""A tower's parameters from input to output, found by watching one pass, so that any library's model will do."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clipmill.towers.blocks import repeated_blocks

_IMAGE_PREFIXES = ("visual", "vision_model")


class Layers(NamedTuple):
    """Grouped as open_clip does: the stem, each block (the last with the final norm), then the projection."""

    groups: list[list[nn.Parameter]]
    blocks: list[nn.Module]  # those of groups[1:-1]

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.groups for parameter in group]


def layers_of(model: Any, images: Tensor, tokens: Tensor) -> dict[str, Layers]:
    """For `image` and `text`. A decoder of captions belongs to neither, and a captioner has no text tower."""
    was_training, encode_text = model.training, getattr(model, "encode_text", lambda tokens: tokens)
    try:
        model.eval()
        towers = {
            "image": _group(model, _in_order_of_use(lambda: model.encode_image(images))),
            "text": _group(model, _in_order_of_use(lambda: encode_text(tokens))),
        }
    finally:
        model.train(was_training)
    placed = {parameter for tower in towers.values() for parameter in tower.parameters}
    for name, parameter in model.named_parameters():
        if parameter not in placed and not name.startswith(("logit_", "text_decoder.")):  # such as a mask token
            towers["image" if name.startswith(_IMAGE_PREFIXES) else "text"].groups[0].append(parameter)
    return towers


def is_norm(module: nn.Module) -> bool:
    return any("Norm" in kind.__name__ for kind in type(module).__mro__)


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: dict[nn.Parameter, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A look at a weight's shape or type is no use of it.
        if isinstance(result[0] if isinstance(result, tuple) and result else result, Tensor):
            given = (item for each in (*args, *(kwargs or {}).values()) for item in _as_items(each))
            self.used |= dict.fromkeys(item for item in given if isinstance(item, nn.Parameter))
        return result


def _as_items(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _in_order_of_use(run: Callable[[], Tensor]) -> list[nn.Parameter]:
    with torch.no_grad(), _Watcher() as watcher:
        run()
    return list(watcher.used)


def _group(model: nn.Module, used: list[nn.Parameter]) -> Layers:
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
        return Layers([loose, []], [])
    in_norms = {p for module in model.modules() if is_norm(module) for p in module.parameters(recurse=False)}
    while loose and loose[0] in in_norms:
        groups[-1].append(loose.pop(0))
    return Layers([*groups, loose], blocks)
