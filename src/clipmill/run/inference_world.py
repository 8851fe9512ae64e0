"""Joining the ranks for a command that runs a model without training it."""

from collections.abc import Iterator
from contextlib import contextmanager

from clipmill.distributed import World, join_world
from clipmill.engine.precision import cuda_kernels
from clipmill.options.execution import ExecutionOptions


@contextmanager
def inference_world(config: ExecutionOptions) -> Iterator[World]:
    with (
        join_world(config.device, timeout=config.rank_timeout) as world,
        cuda_kernels(world.device, deterministic=config.deterministic),
    ):
        yield world
