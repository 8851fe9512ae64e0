"""Putting an objective under DDP."""

import inspect

import torch
from torch.nn.parallel import DistributedDataParallel

from clipmill.contracts import Batch
from clipmill.distributed import World
from clipmill.engine.grad_cache import GradCache
from clipmill.options.base import RawOptions


def wrap_in_ddp(
    grad_cache: GradCache, world: World, micro_batches: list[Batch], step: int, *, static_graph: bool
) -> None:
    """Wrap the objective, with trial passes over the first step's data that leave no trace."""
    objective = grad_cache.objective
    statistics = grad_cache.statistics.snapshot()
    # With a separable loss, the last backward pass reaches only one tower.
    has_unused = grad_cache.separates or any(world.gather(_has_unused_parameters(grad_cache, micro_batches[0], step)))
    # Running statistics do not affect training, and the main rank's are the ones that are saved and evaluated.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    own_buffers: RawOptions = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    grad_cache.wrapped = DistributedDataParallel(
        objective,
        gradient_as_bucket_view=True,
        static_graph=static_graph,
        find_unused_parameters=has_unused and not static_graph,
        **own_buffers,
    )
    # DDP regroups its buckets after its first backward pass (a static graph's second), and from three ranks
    # up the grouping decides the order of additions. A resumed run has the same bits only once that is over.
    if world.size > 2:
        for _ in range(2 if static_graph else 1):
            grad_cache(micro_batches, step)
            objective.zero_grad()
    grad_cache.statistics.restore(statistics)


def _has_unused_parameters(grad_cache: GradCache, batch: Batch, step: int) -> bool:
    features, sums = grad_cache.forward(grad_cache.prepare(batch), step, 0)
    total = torch.stack([output.float().sum() for output in (*features.values(), *sums.values())]).sum()
    trainable = [parameter for parameter in grad_cache.objective.parameters() if parameter.requires_grad]
    return any(gradient is None for gradient in torch.autograd.grad(total, trainable, allow_unused=True))
