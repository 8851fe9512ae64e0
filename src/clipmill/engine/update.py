"""One update, for every recipe."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from clipmill.contracts import Batch
from clipmill.distributed import World
from clipmill.engine.ddp import wrap_in_ddp
from clipmill.engine.ema import EMA
from clipmill.engine.fsdp import is_sharded, total_norm
from clipmill.engine.grad_cache import GradCache
from clipmill.engine.loss_scaler import LossScaler
from clipmill.engine.optimizers import step_unless


@dataclass(frozen=True)
class Update:
    grad_cache: GradCache
    optimizer: torch.optim.Optimizer
    loss_scaler: LossScaler
    world: World
    clip_norm: float | None = None
    static_graph: bool = False
    ema: EMA | None = None
    # Called while the parameters hold their gradients, with the step and the loss scale that those still carry.
    watch: Callable[[int, Tensor | None], None] | None = None

    def __call__(self, micro_batches: list[Batch], step: int, lr: float) -> dict[str, Tensor]:
        """Returns scalars for the log, without waiting for them."""
        objective, statistics = self.grad_cache.objective, self.grad_cache.statistics
        if self.world.is_distributed and self.grad_cache.wrapped is objective and not is_sharded(objective):
            wrap_in_ddp(self.grad_cache, self.world, micro_batches, step, static_graph=self.static_graph)
        before = statistics.snapshot()
        scale = self.loss_scaler.loss_scale if self.loss_scaler.scales_loss else None
        loss = self.grad_cache(micro_batches, step, 1.0 if scale is None else scale)
        if self.watch:
            self.watch(step, scale)

        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        norm = total_norm([p.grad for p in parameters if p.grad is not None], self.world)
        if scale is not None:
            norm = norm / scale
        divisor = scale
        if self.clip_norm is not None:
            excess = ((norm + 1e-6) / self.clip_norm).clamp(min=1)
            divisor = excess if divisor is None else excess * divisor

        skip = self.loss_scaler.record(loss, norm)
        step_unless(self.optimizer, lr, skip=skip, divisor=divisor)
        self.optimizer.zero_grad()
        statistics.restore([torch.where(skip, *pair) for pair in zip(before, statistics.snapshot(), strict=True)])
        with torch.no_grad():
            objective.after_update()
            if self.ema:
                self.ema.update(skip)
            return {"loss": loss, "grad_norm": norm, **objective.gauges(), **self.loss_scaler.gauges()}
