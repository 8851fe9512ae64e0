"""Switching TF32 on CUDA on or off for a while, whichever of torch's two interfaces the caller has used.

torch keeps old flags (`allow_tf32`) and new settings (`fp32_precision`) for the same thing, and raises when an old
one is read while they disagree. Its own compiler and other libraries still read the old ones, so both are set.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_BACKENDS: Any = torch.backends  # its type hints lack the new settings


@contextmanager
def using_tf32(is_allowed: bool) -> Iterator[None]:
    matmul, cudnn, on_cpu = _BACKENDS.cuda.matmul, _BACKENDS.cudnn, _BACKENDS.mkldnn.matmul
    before = [(operator, operator.fp32_precision) for operator in (matmul, cudnn.conv, cudnn.rnn, on_cpu)]
    # With these values, the old flag of matrix products can be read whatever it is.
    matmul.fp32_precision = on_cpu.fp32_precision = cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    old_matmul = torch.get_float32_matmul_precision()
    try:
        old_cudnn = cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        old_cudnn = True
    matmul.allow_tf32 = cudnn.allow_tf32 = is_allowed
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if is_allowed else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_matmul)
        cudnn.allow_tf32 = old_cudnn
        for operator, precision in before:
            operator.fp32_precision = "none"  # which follows the setting for all operators, as it may have before
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision
