"""Backward passes that have no deterministic CUDA kernel, and so would raise under `--deterministic`.

They run on the CPU instead, whichever library's model calls them. Most resize a table of positions, which is small.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from clipmill.torch_private import scoped_library

# After the list in the documentation of `torch.use_deterministic_algorithms`.
BACKWARD_ON_THE_CPU = (
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "grid_sampler_2d", "grid_sampler_3d"),
    *("avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d"),
    *("fractional_max_pool2d", "fractional_max_pool3d", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d"),
)
_Gradients = Tensor | tuple[Tensor | None, ...]


@contextmanager
def deterministic_backward() -> Iterator[None]:
    with scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            for name in BACKWARD_ON_THE_CPU:
                operator = getattr(torch.ops.aten, f"{name}_backward").default
                library.impl(operator, partial(_on_the_cpu, operator), "CUDA", allow_override=True)
        yield


def _on_the_cpu(operator: Callable[..., _Gradients], upstream: Tensor, *inputs: object) -> _Gradients:
    gradients = operator(_for_the_cpu(upstream), *map(_for_the_cpu, inputs))
    if isinstance(gradients, Tensor):
        return gradients.to(upstream)
    return tuple(None if each is None else each.to(upstream) for each in gradients)


def _for_the_cpu(value: object) -> object:
    """Not all of its kernels take 16-bit numbers."""
    if not isinstance(value, Tensor):
        return value
    return value.cpu().float() if value.dtype in (torch.float16, torch.bfloat16) else value.cpu()
