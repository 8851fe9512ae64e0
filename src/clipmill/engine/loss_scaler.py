"""Surviving non-finite steps. All of this stays on the device, so no step waits for an answer."""

import torch
from torch import Tensor, nn

from clipmill.torch_private import foreach_copy

_GROWTH_INTERVAL = 2000


class LossScaler(nn.Module):
    """Counts skipped steps and, under float16, adapts the loss scale as torch's `GradScaler` does."""

    loss_scale: Tensor
    clean_steps: Tensor
    skipped_steps: Tensor
    skipped_in_a_row: Tensor

    def __init__(self, *, scales_loss: bool) -> None:
        super().__init__()
        self.scales_loss = scales_loss
        self.register_buffer("loss_scale", torch.tensor(65536.0))
        self.register_buffer("clean_steps", torch.tensor(0))
        self.register_buffer("skipped_steps", torch.tensor(0))
        # A new launch starts with a clean record, since its user may have cured the cause.
        self.register_buffer("skipped_in_a_row", torch.tensor(0), persistent=False)

    def record(self, loss: Tensor, gradient_norm: Tensor) -> Tensor:
        """Whether to skip this step. Both inputs are global, so all ranks agree."""
        skip = ~(loss + gradient_norm).isfinite()
        alarming = skip
        if self.scales_loss:
            # Overflows are how the scale finds its level.
            alarming = skip & (~loss.isfinite() | (self.loss_scale <= 1))
            self.clean_steps = torch.where(skip, 0, self.clean_steps + 1)
            factor = torch.where(skip, 0.5, torch.where(self.clean_steps % _GROWTH_INTERVAL == 0, 2.0, 1.0))
            self.loss_scale = (self.loss_scale * factor).clamp(1, 2.0**32)
        self.skipped_steps = self.skipped_steps + skip
        self.skipped_in_a_row = torch.where(skip, self.skipped_in_a_row + alarming, 0)
        return skip

    def gauges(self) -> dict[str, Tensor]:
        counts = {"skipped_steps": self.skipped_steps, "skipped_in_a_row": self.skipped_in_a_row}
        return counts | {"loss_scale": self.loss_scale} if self.scales_loss else counts


class RunningStatistics:
    """The buffers that a forward pass advances, which must do so once a step, and not in a skipped one."""

    def __init__(self, module: nn.Module) -> None:
        norms = [m for m in module.modules() if getattr(m, "track_running_stats", False)]
        buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._groups = [[b for b in buffers if b.dtype == dtype] for dtype in dict.fromkeys(b.dtype for b in buffers)]

    def snapshot(self) -> list[Tensor]:
        return [torch.cat([buffer.flatten() for buffer in group]) for group in self._groups]

    def restore(self, snapshot: list[Tensor]) -> None:
        for group, values in zip(self._groups, snapshot, strict=True):
            foreach_copy([b.view(-1) for b in group], values.split([b.numel() for b in group]))
