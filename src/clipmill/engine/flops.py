"""Counting the FLOPs of a model's forward and backward passes with torch's formulas, from a forward pass alone.

`FlopCounterMode` would need a real backward pass, whose count includes what gradient checkpointing recomputes, and
whose eager activations may not fit where the compiled ones do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from clipmill.options.base import RawOptions
from clipmill.torch_private import CPU_FLASH_ATTENTION, FLASH_ATTENTION, TorchDispatchMode

_FORMULAS = flop_registry | {CPU_FLASH_ATTENTION: flop_registry[FLASH_ATTENTION]}


class FlopCount(TorchDispatchMode):
    """Of matrix products, convolutions and attention. Each costs as much again for a factor that needs a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __torch_dispatch__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: RawOptions | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if formula := _FORMULAS.get(getattr(func, "overloadpacket", None)):
            learning = sum(isinstance(each, Tensor) and each.ndim > 1 and each.requires_grad for each in args)
            passes = 1 + min(2, learning) if torch.is_grad_enabled() else 1
            self.total += passes * formula(*args, **(kwargs or {}), out_val=result)
        return result


@contextmanager
def counting_flops() -> Iterator[FlopCount]:
    """Keeps no activations, so nothing that is computed here can be differentiated."""
    with (
        torch.compiler.set_stance("force_eager"),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing),
        FlopCount() as count,
    ):
        yield count
