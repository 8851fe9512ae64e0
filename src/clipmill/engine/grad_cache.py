"""The gradient of a global batch's loss, exact for any ranks and micro-batches.

A cross-sample loss needs every sample's features before any sample's backward pass. So the features come
first, without graphs; the loss is differentiated with respect to them; and each micro-batch is then replayed
with its rows of that gradient. The last one keeps its graph, and needs no replay.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from clipmill.contracts import FIXED, Batch, Objective, Outputs
from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.engine.flops import counting_flops
from clipmill.engine.fsdp import average_unsharded_gradients, is_sharded
from clipmill.engine.loss_scaler import RunningStatistics
from clipmill.engine.precision import autocast
from clipmill.engine.stopwatch import Stopwatch
from clipmill.seeds import derive_seed


class GradCache:
    def __init__(self, objective: Objective, world: World, split: BatchSplit, dtype: torch.dtype, seed: int) -> None:
        self.objective = objective
        self.wrapped: nn.Module = objective  # what is called: the objective, or DDP around it
        self.statistics = RunningStatistics(objective)
        self.stopwatch = Stopwatch(world.device)
        self._world = world
        self._dtype = dtype
        self._seed = seed
        self._rank_sizes = split.rank_sizes
        self._rows = split.rows(world.rank)
        self._micro_sizes = [len(rows) for rows in split.micro_rows(world.rank)]

    def __call__(self, micro_batches: list[Batch], step: int, loss_scale: Tensor | float = 1.0) -> Tensor:
        """Leave `loss_scale` times the gradient in the parameters of every rank, and return the loss."""
        batches = [self.prepare(batch) for batch in micro_batches]
        denominators = self._global_counts(batches)
        weight = loss_scale * self._world.size  # DDP and FSDP average over ranks, where we want the sum
        last = len(batches) - 1
        loss = torch.zeros((), device=self._world.device)
        order = list(range(last + 1))
        feature_gradients: list[dict[str, Tensor]] = [{} for _ in order]
        kept = advanced_once = None

        if self.objective.has_joint_loss:
            with torch.no_grad():
                features = [self.forward(batches[number], step, number).features for number in range(last)]
            with self._synchronised(last == 0):
                kept = self.forward(batches[last], step, last)
            advanced_once = self.statistics.snapshot()
            fixed = [name for name, feature in kept.features.items() if not feature.requires_grad]
            for number, first_pass in enumerate(features):
                batches[number] = batches[number] | {FIXED + name: first_pass[name] for name in fixed}
            loss, feature_gradients = self._differentiate_joint_loss([*features, kept.features], weight)
            order = [last, *range(last)]  # the kept graph first, or it would hold its memory throughout

        for number in order:
            # Only the final forward and backward may synchronise, or ranks would end with different gradients.
            with self._synchronised(number == order[-1]):
                outputs, kept = kept or self.forward(batches[number], step, number), None
                terms = [total / denominators[name] for name, total in outputs.sums.items()]
                pairs = [(outputs.features[name], gradient) for name, gradient in feature_gradients[number].items()]
                pairs += [(term * weight, torch.ones_like(term)) for term in terms]
                tensors, gradients = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
                if number == order[-1] and self._world.is_distributed:
                    tensors[0].register_hook(self._time_the_last_reduction)
                torch.autograd.backward(tensors, gradients)
            loss = sum((term.detach() for term in terms), loss)

        if is_sharded(self.objective):
            average_unsharded_gradients(self.objective, self._world)
        if advanced_once is not None:
            self.statistics.restore(advanced_once)
        loss = self._world.sum(loss)
        self.stopwatch.stop()
        return loss

    def count_flops(self, batch: Batch, step: int) -> float:
        """This rank's in a step, going by its first micro-batch; without replays or the joint loss. Leaves no trace."""
        statistics = self.statistics.snapshot()
        with counting_flops() as count:
            self.forward(self.prepare(batch), step, 0)
        self.statistics.restore(statistics)
        return count.total * len(self._rows) / self._micro_sizes[0]

    def prepare(self, batch: Batch) -> Batch:
        with torch.no_grad(), autocast(self._world.device, self._dtype):
            return self.objective.prepare(batch)

    def forward(self, batch: Batch, step: int, number: int) -> Outputs:
        """Dropout draws from the step, so a replay or a resumed run has the same masks, with no state to keep."""
        device = self._world.device
        seed = derive_seed(self._seed, "forward", step, self._world.rank, number)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        with autocast(device, self._dtype):
            return self.wrapped(batch)

    def _synchronised(self, now: bool) -> AbstractContextManager[Any]:
        """FSDP reduces after every micro-batch, or each rank would hold whole gradients in between."""
        return (
            self.wrapped.no_sync() if not now and isinstance(self.wrapped, DistributedDataParallel) else nullcontext()
        )

    def _time_the_last_reduction(self, _gradient: Tensor) -> None:
        """Autograd calls this back when its own work is done, and only then DDP, which waits for the other ranks."""
        torch.autograd.Variable._execution_engine.queue_callback(partial(self.stopwatch.start, "communication"))

    def _communicating(self) -> AbstractContextManager[None]:
        return self.stopwatch.during("communication" if self._world.is_distributed else None)

    def _global_counts(self, batches: list[Batch]) -> dict[str, Tensor]:
        counts = [self.objective.counts(batch) for batch in batches]
        if not counts[0]:
            return {}
        with self._communicating():
            totals = self._world.sum(torch.stack([torch.stack(list(each.values())) for each in counts]).sum(0))
        # Where nothing was counted the sum is zero too, and stays attached to the graph.
        return dict(zip(counts[0], torch.where(totals > 0, totals, 1), strict=True))

    def _differentiate_joint_loss(
        self, features: list[dict[str, Tensor]], weight: Tensor | float
    ) -> tuple[Tensor, list[dict[str, Tensor]]]:
        """This rank's share of the loss, and for each micro-batch the whole loss's gradient for its features."""
        template = features[-1]
        widths = [feature[0].numel() for feature in template.values()]

        def flat(parts: dict[str, Tensor]) -> Tensor:  # one matrix, so that each direction is one collective
            return torch.cat([part.detach().reshape(len(part), -1) for part in parts.values()], dim=1)

        def named(matrix: Tensor) -> dict[str, Tensor]:
            columns = zip(template.items(), matrix.split(widths, dim=1), strict=True)
            return {name: part.reshape(-1, *like.shape[1:]).to(like.dtype) for (name, like), part in columns}

        with self._communicating():
            gathered = self._world.gather_rows(torch.cat([flat(each) for each in features]), self._rank_sizes)
        share = self.objective.joint_loss(named(gathered.requires_grad_()), self._rows)
        [gradient] = torch.autograd.grad(share * weight, gathered)
        with self._communicating():
            own = self._world.sum_own_rows(gradient, self._rank_sizes)
        return share.detach(), [named(part) for part in own.split(self._micro_sizes)]
