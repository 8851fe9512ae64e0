"""Gradient caching: the gradient of a global batch's loss, exact for any ranks and micro-batches.

A cross-sample loss needs every sample's features before any sample's backward pass. So the features come first. The
loss is differentiated with respect to them, and each micro-batch then gets its rows of that gradient. As many
micro-batches as fit keep their graphs for that; the others run without one, and are replayed.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from clipmill.config.naflex import NaFlexSchedule
from clipmill.contracts import Batch, FeaturePart, Objective, Outputs
from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.engine.flops import counting_flops
from clipmill.engine.fsdp import average_unsharded_gradients, is_sharded
from clipmill.engine.gather import GatheredFeatures
from clipmill.engine.loss_scaler import RunningStatistics
from clipmill.engine.precision import autocast
from clipmill.engine.stopwatch import Stopwatch
from clipmill.errors import InputError
from clipmill.seeds import derive_seed
from clipmill.terminal import log
from clipmill.torch_private import after_backward, graph_leaves, reduce_in_next_backward
from clipmill.towers.replay import ReplayCache, replay_cache


@dataclass
class _MicroBatch:
    number: int
    batch: Batch
    kept: Outputs | None = None  # of the first pass, with its graph
    cache: ReplayCache | None = None  # or else what the first pass leaves for the replay
    feature_gradients: Batch = field(default_factory=dict)


class GradCache:
    def __init__(
        self,
        objective: Objective,
        world: World,
        split: BatchSplit,
        dtype: torch.dtype,
        seed: int,
        naflex: NaFlexSchedule | None = None,
    ) -> None:
        self.objective = objective
        self.wrapped: nn.Module = objective  # what is called: the objective, or DDP around it
        self.statistics = RunningStatistics(objective)
        self.stopwatch = Stopwatch(world.device)
        self._world = world
        self._dtype = dtype
        self._seed = seed
        self._naflex = naflex
        self._use_split(split)
        self._is_loss_checked = False
        self.separates = objective.is_separable and split.micro_batches > 1

    def __call__(self, micro_batches: list[Batch], step: int, loss_scale: Tensor | float = 1.0) -> Tensor:
        """Leave `loss_scale` times the gradient in the parameters of every rank, and return the loss."""
        if self._naflex:
            self._use_split(self._split.resized(self._naflex.batch_sizes(step)))
            loss_scale = loss_scale * self._naflex.loss_weight(step)
        passes = [_MicroBatch(number, self.prepare(batch)) for number, batch in enumerate(micro_batches)]
        denominators = self._global_counts([each.batch for each in passes])
        weight = loss_scale * self._world.size  # DDP and FSDP average over ranks, where we want the sum
        part: FeaturePart | None = "columns" if self.separates else None
        loss, advanced_once = torch.zeros((), device=self._world.device), None

        with self._deferring_reduction():
            if self.objective.has_joint_loss:
                features = [self._first_pass(each, step, part) for each in passes]
                loss = self._differentiate_joint_loss(passes, features, step, weight)
                advanced_once = self.statistics.snapshot()
                del features
                passes.sort(key=lambda each: each.kept is None)  # kept graphs first, which frees their memory
            for each in passes:
                with replay_cache(each.cache):
                    outputs = each.kept or self.forward(each.batch, step, each.number, part)
                each.kept = None
                terms = [total / denominators[name] for name, total in outputs.sums.items()]
                pairs = [(outputs.features[name], gradient) for name, gradient in each.feature_gradients.items()]
                pairs += [(term * weight, torch.ones_like(term)) for term in terms]
                self._backward(pairs, is_last=each is passes[-1])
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
        if self._naflex:
            self._use_split(self._split.resized(self._naflex.batch_sizes(step)))
        statistics = self.statistics.snapshot()
        with counting_flops() as count:
            self.forward(self.prepare(batch), step, 0)
        self.statistics.restore(statistics)
        return count.total * len(self._rows) / len(self._micro_rows[0])

    def prepare(self, batch: Batch) -> Batch:
        with torch.no_grad(), autocast(self._world.device, self._dtype):
            return self.objective.prepare(batch)

    def forward(self, batch: Batch, step: int, number: int, part: FeaturePart | None = None) -> Outputs:
        """Dropout draws from the step, so a replay or a resumed run has the same masks, with no state to keep."""
        device = self._world.device
        seed = derive_seed(self._seed, "forward", step, self._world.rank, number)
        if part == "rows":
            seed = derive_seed(seed, part)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        with autocast(device, self._dtype):
            return self.wrapped(batch, part) if part else self.wrapped(batch)

    def _use_split(self, split: BatchSplit) -> None:
        self._split, self._rows, self._micro_rows = (
            split,
            split.rows(self._world.rank),
            split.micro_rows(self._world.rank),
        )

    def _first_pass(self, each: _MicroBatch, step: int, part: FeaturePart | None) -> Batch:
        if each.number >= self._split.micro_batches - self._split.kept_graphs:
            each.kept = self.forward(each.batch, step, each.number, part)
            return each.kept.features
        each.cache = ReplayCache(self._world.device, holds_activations=each.number < self._split.cached_prefixes)
        with torch.no_grad(), replay_cache(each.cache):
            features = self.forward(each.batch, step, each.number, part).features
        each.cache.is_replaying = True
        return features

    def _backward(self, pairs: list[tuple[Tensor, Tensor]], *, is_last: bool) -> None:
        """From tensors and their gradients."""
        tensors, gradients = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        if is_last and self._world.is_distributed:
            tensors[0].register_hook(self._time_the_last_reduction)
            if isinstance(self.wrapped, DistributedDataParallel) and self._split.micro_batches > 1:
                reduce_in_next_backward(self.wrapped, tensors)
        torch.autograd.backward(tensors, gradients)

    def _deferring_reduction(self) -> AbstractContextManager[object]:
        """DDP reduces only in the last backward pass. FSDP does in each, or ranks would hold whole gradients."""
        if isinstance(self.wrapped, DistributedDataParallel) and self._split.micro_batches > 1:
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

    def _differentiate_joint_loss(
        self, passes: list[_MicroBatch], parts: list[Batch], step: int, weight: Tensor | float
    ) -> Tensor:
        """Give each micro-batch the whole loss's gradient for its features. Returns this rank's share of the loss."""
        if scalars := [name for name, feature in parts[-1].items() if not feature.ndim]:
            raise InputError(f"The recipe's feature {scalars[0]} is a scalar. Give it rows with `.expand(batch_size)`.")
        own = {name: torch.cat([part[name].detach() for part in parts]) for name in parts[-1]}
        with self._communicating():
            gathered = GatheredFeatures(own, self._row_counts(own), self._world)
        if self.separates:
            share = torch.stack([self._run_rows(each, gathered, step, weight) for each in passes]).sum()
        else:
            share = self.objective.joint_loss(gathered.features(), self._rows)
            if share.requires_grad:
                self._warn_of_bypassed_parameters(share)
                (share * weight).backward(inputs=gathered.leaves)
        with self._communicating():
            gradients = gathered.own_gradients()
        for name, gradient in gradients.items():
            for each, piece in zip(passes, gradient.split([len(part[name]) for part in parts]), strict=True):
                each.feature_gradients[name] = piece
        return share.detach()

    def _run_rows(self, each: _MicroBatch, columns: GatheredFeatures, step: int, weight: Tensor | float) -> Tensor:
        """One forward and backward pass, which also adds to the gradients of the columns."""
        rows, features = self._micro_rows[each.number], columns.features()
        for name, own in self.forward(each.batch, step, each.number, "rows").features.items():
            features[name] = own.new_zeros(self._split.global_size, *own.shape[1:])  # the other rows are never read
            features[name][rows.start : rows.stop] = own
        share = self.objective.joint_loss(features, rows)
        (share * weight).backward()
        return share.detach()

    def _warn_of_bypassed_parameters(self, share: Tensor) -> None:
        if not self._is_loss_checked and any(isinstance(leaf, nn.Parameter) for leaf in graph_leaves(share)):
            log.warning(
                "The recipe's joint_loss uses a parameter directly, so that parameter gets no gradient from the "
                "loss. Return it from `forward` as a feature, with `.expand(batch_size)` if it is a scalar."
            )
        self._is_loss_checked = True

    def _row_counts(self, features: Batch) -> dict[str, tuple[int, ...]]:
        """Of each feature, on each rank."""
        if self.objective.one_row_per_sample:
            return dict.fromkeys(features, tuple(self._split.rank_sizes))
        table = torch.zeros(len(features), self._world.size, dtype=torch.int64)
        table[:, self._world.rank] = torch.tensor([len(feature) for feature in features.values()])
        counts = torch.tensor(self._world.sum_on_host(table.flatten().tolist())).view_as(table)
        return dict(zip(features, map(tuple, counts.tolist()), strict=True))
