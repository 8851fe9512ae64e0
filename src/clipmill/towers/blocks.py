"""Finding the repeated blocks of a model, whichever library it comes from."""

from torch import nn

_STACKS = (nn.ModuleList, nn.Sequential)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of its innermost stacks of one class: a transformer's layers, or those of a convolutional stage.

    Single layers and bare containers do not count, since their parent may use their weights without calling them.
    """
    inner = [block for child in model.children() for block in repeated_blocks(child)]
    if inner or not isinstance(model, _STACKS) or len({type(member) for member in model}) != 1:
        return list(dict.fromkeys(inner))
    return [member for member in model.children() if _is_a_block(member)]


def _is_a_block(module: nn.Module) -> bool:
    layers_with_weights = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
    return len(layers_with_weights) > 2 and not isinstance(module, (*_STACKS, nn.ModuleDict))
