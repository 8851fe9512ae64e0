"""Every use of torch's private API. Check these when the bound on its version moves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._utils import ExceptionWrapper as ExceptionWrapper
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import Dataset
from torch.utils.data._utils import worker

Context = Any  # what autograd gives a custom function
foreach_copy = torch._foreach_copy_
foreach_lerp = torch._foreach_lerp_
scoped_library = torch.library._scoped_library
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention
CPU_FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class AdamW(torch.optim.AdamW):
    """Gives its kernel the rank's own shards. DTensor would derive all their layouts again for every new rate."""

    def _init_group(self, group: dict[str, object], *lists: list[Tensor]) -> bool:
        has_complex = super()._init_group(group, *lists)
        for tensors in lists:
            tensors[:] = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
        return has_complex


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call this once the pass has done its own work."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def mark_rows_dynamic(tensor: Tensor | None) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def keep_graph_whole_under_ddp(module: torch.nn.Module) -> None:
    """For a compiled module, whose graph DDPOptimizer would cut wherever its weights fill one of DDP's buckets."""
    compiled = module._compiled_call_impl
    assert compiled is not None

    def call(*arguments: object, **named: object) -> object:
        with torch._dynamo.config.patch(optimize_ddp=False):
            return compiled(*arguments, **named)

    module._compiled_call_impl = call


def allow_compiled_variants(count: int) -> None:
    torch._dynamo.config.recompile_limit = max(count, torch._dynamo.config.recompile_limit)


def pose_as_loader_worker(number: int, count: int) -> None:
    """`default_collate` then stacks straight into shared memory, and `get_worker_info` answers a user's code."""
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=number, dataset=Dataset())


def reduce_in_next_backward(ddp: DistributedDataParallel, outputs: Sequence[Tensor]) -> None:
    """Although the forward pass that gave these outputs ran under `no_sync`. torch's own pipelining does the same."""
    ddp.reducer.prepare_for_backward(list(outputs))


def graph_leaves(output: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from `output` would give a gradient."""
    seen = set()
    pending = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
