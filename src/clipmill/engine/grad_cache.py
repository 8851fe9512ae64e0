"""Gradient caching: the gradient of a global batch's loss, exact for any ranks and micro-batches.

A cross-sample loss needs every sample's features before any sample's backward pass. So the features come
first, without graphs; the loss is differentiated with respect to them; and each micro-batch is then replayed
with its rows of that gradient. The last one keeps its graph, and needs no replay.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from clipmill.contracts import FIXED, Batch, Objective, Outputs
from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.engine.flops import counting_flops
from clipmill.engine.fsdp import average_unsharded_gradients, is_sharded
from clipmill.engine.gather import GatheredFeatures
from clipmill.engine.loss_scaler import RunningStatistics
from clipmill.engine.precision import autocast
from clipmill.engine.stopwatch import Stopwatch
from clipmill.seeds import derive_seed
from clipmill.torch_private import after_backward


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
        self._first_micro_size = len(split.micro_rows(world.rank)[0])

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
                outputs = kept or self.forward(batches[number], step, number)
                kept = None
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
        return count.total * len(self._rows) / self._first_micro_size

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

    def _synchronised(self, now: bool) -> AbstractContextManager[object]:
        """FSDP reduces after every micro-batch, or each rank would hold whole gradients in between."""
        if isinstance(self.wrapped, DistributedDataParallel) and not now:
            return self.wrapped.no_sync()
        return nullcontext()

    def _time_the_last_reduction(self, _gradient: Tensor) -> None:
        """Autograd calls this back when its own work is done, and only then DDP, which waits for the other ranks."""
        after_backward(partial(self.stopwatch.start, "communication"))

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

    def _differentiate_joint_loss(self, parts: list[Batch], weight: Tensor | float) -> tuple[Tensor, list[Batch]]:
        """This rank's share of the loss, and for each micro-batch the whole loss's gradient for its features."""
        own = {name: torch.cat([part[name].detach() for part in parts]) for name in parts[-1]}
        with self._communicating():
            gathered = GatheredFeatures(own, self._row_counts(own), self._world)
        share = self.objective.joint_loss(gathered.features, self._rows)
        (share * weight).backward(inputs=gathered.leaves)
        with self._communicating():
            gradients = gathered.own_gradients()
        pieces = {name: gradient.split([len(part[name]) for part in parts]) for name, gradient in gradients.items()}
        return share.detach(), [dict(zip(pieces, each, strict=True)) for each in zip(*pieces.values(), strict=True)]

    def _row_counts(self, features: Batch) -> dict[str, tuple[int, ...]]:
        """Of each feature, on each rank."""
        if self.objective.one_row_per_sample:
            return dict.fromkeys(features, tuple(self._rank_sizes))
        table = torch.zeros(len(features), self._world.size, dtype=torch.int64)
        table[:, self._world.rank] = torch.tensor([len(feature) for feature in features.values()])
        counts = torch.tensor(self._world.sum_on_host(table.flatten().tolist())).view_as(table)
        return dict(zip(features, map(tuple, counts.tolist()), strict=True))
