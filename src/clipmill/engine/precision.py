"""Number formats and kernel settings. Weights are always float32; low precision is autocast."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from clipmill.engine.deterministic import deterministic_backward
from clipmill.options.execution import PrecisionName
from clipmill.towers.tf32 import using_tf32

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
# As torch names them, on x86 and on ARM. Any one will do.
_CPU_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def compute_dtype(precision: PrecisionName) -> torch.dtype:
    if precision == "fp32":
        return torch.float32
    return torch.float16 if precision in ("amp", "fp16", "pure_fp16") else torch.bfloat16


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this is a CPU known to have no instructions for the format."""
    capabilities = getattr(torch.cpu, "get_capabilities", None)  # older releases of torch cannot say
    if device.type != "cpu" or dtype not in _CPU_INSTRUCTIONS or capabilities is None:
        return False
    return not any(capabilities().get(name) for name in _CPU_INSTRUCTIONS[dtype])


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


@contextmanager
def cuda_kernels(device: torch.device, *, deterministic: bool) -> Iterator[None]:
    """Either TF32 and cuDNN's autotuner, or the same bits in every run. The caller's settings come back."""
    if device.type != "cuda":
        yield
        return
    cudnn, had_workspace = torch.backends.cudnn, _WORKSPACE in os.environ
    was_tuning, was_deterministic = cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault(_WORKSPACE, ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with using_tf32(not deterministic), deterministic_backward() if deterministic else nullcontext():
            yield
    finally:
        cudnn.benchmark = was_tuning
        torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warned)
        if not had_workspace:
            os.environ.pop(_WORKSPACE, None)
