"""A trial run of the user's job in a scratch folder: its loader's rate, and one update against the plain path."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Batch, Transform
from clipmill.data.loader import StepLoader
from clipmill.distributed import World
from clipmill.engine.fsdp import whole_tensor
from clipmill.losses.dense import dense_losses
from clipmill.options.base import RawOptions
from clipmill.parallel import usable_cores
from clipmill.recipes.lookup import find_recipe
from clipmill.run.build import BuiltRun, build_run, prepare_method, prepare_model
from clipmill.run.doctor.results import Finding
from clipmill.run.doctor.storage import EVALUATION_DATA, with_little_data
from clipmill.run.folder import RunFolder
from clipmill.run.plan import RunPlan, plan_run
from clipmill.storage.node_cache import cancel_background
from clipmill.towers.tf32 import using_tf32

LOADER_CURE = "Training would fail in the same way. `clipmill inspect` and `clipmill train --dry-run` say more."
UPDATE_CURE = (
    "Run this again with --no-fast-towers, without --torchcompile or --fsdp, or on other nodes, "
    "and train with whichever passes."
)
_LOADER_SECONDS = 3
_LOADER_ROWS = 32
_MOST_LOADER_BATCHES = 16
_ROWS_OF_A_RANK = 4
_TOLERANCE = 2e-3  # rounding in float32 stays far below this, and a missing rank or micro-batch far above
_UNSET = (
    *EVALUATION_DATA,
    *("val_fraction", "split_key", "best_metric", "remote_sync", "resume", "continue_from", "export", "alpha"),
    *("phases", "total_samples", "lr_scheduler", "warmup_ratio", "ema_decay"),
)


@dataclass(frozen=True)
class Sizes:
    """In bytes. Without a trial of the loader, those of 64 pictures of 224 pixels."""

    micro_batch: int = 64 * 224 * 224 * 3
    micro_batches: int = 1
    checkpoint: int = 0


class Trial:
    def __init__(self, config: TrainConfig, scratch: Path) -> None:
        self.sizes = Sizes()
        fields = type(config).model_fields
        changes = {name: fields[name].default for name in _UNSET if name in fields}
        changes |= dict.fromkeys(("output_dir", "index_cache", "shard_cache"), str(scratch))
        changes |= {"max_steps": _MOST_LOADER_BATCHES + 1, "warmup": 0, "cache_features": False, "workers": 0}
        self._config = config.model_copy(update=changes)
        self._workers = config.workers

    def check_loader(self, world: World, ranks_on_node: int) -> Finding:
        """One process of each node does the work of one loader worker. It needs no other rank."""
        alone = World(world.device)
        plan = self._plan({}, alone, world.size)
        built, _, method = prepare_method(plan, prepare_model(plan, alone), None)
        rows = range(min(_LOADER_ROWS, plan.split.global_size))
        with _loader_of(plan, method.transform, alone) as loader:
            first = loader.load((0, rows))  # which may have to wait for a shard
            batches, damaged, began, cpu_began = 0, list(first.damaged), time.perf_counter(), time.process_time()
            while batches < _MOST_LOADER_BATCHES and time.perf_counter() - began < _LOADER_SECONDS:
                batches += 1
                damaged += loader.load((batches, rows)).damaged
            seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
        sample_bytes = sum(tensor.nbytes for tensor in first.batch.values()) // len(rows)
        # A weight that trains has two moments too.
        checkpoint = sum(p.nbytes * (3 if p.requires_grad else 1) for p in built.model.parameters())
        micro_batch = plan.split.resized(plan.batch_size_at(0)).largest_micro_batch
        self.sizes = Sizes(sample_bytes * micro_batch, plan.split.micro_batches, checkpoint)

        samples, tried = batches * len(rows), (batches + 1) * len(rows)
        if len(damaged) > plan.config.max_damaged_fraction * tried:
            text = f"{len(damaged)} of {tried} samples are unusable, such as {damaged[0].describe()}"
            return Finding("failed", text, "Check the data with `clipmill inspect`, or raise --max-damaged-fraction.")
        cores, workers = min(usable_cores(), _cores_of_node() / ranks_on_node), max(1, self._workers)
        of_a_core = samples / cpu_seconds
        of_a_rank = min(cores * of_a_core, workers * samples / seconds)
        text = (
            f"{of_a_core:,.0f} samples/s for each core, so at most {of_a_rank:,.0f} for a rank "
            f"with {self._workers} worker(s) on {cores:.3g} core(s)"
        )
        figures = {"samples_per_core_second": of_a_core, "samples_per_rank_second": of_a_rank}
        if cores < self._workers:
            cure = "A rank has fewer cores than workers. Lower --workers, or raise srun's --cpus-per-task."
            return Finding("warning", text, cure, figures)
        return Finding("ok", text, figures=figures)

    def check_update(self, world: World) -> Finding:
        """Every rank calls this. Both paths run in float32, on the same few samples, without dropout."""
        small: dict[str, object] = {
            "global_batch_size": _ROWS_OF_A_RANK * world.size,
            "batch_size": None,
            "accum_freq": 2,
        }
        small |= {"kept_graphs": 1, "precision": "fp32", "lanes": None, "read_run": None, "naflex_loss_scale": "none"}
        plain: dict[str, object] = dict.fromkeys(("fast_towers", "torchcompile", "fsdp", "grad_checkpointing"), False)
        with using_tf32(False):
            plain_loss, expected = _plain_gradients(*self._first_step(small | plain, world), world)
            parts, batches = self._first_step(small, world)
            loss, gradients, has_moved = _one_update(parts, batches)
        error, name = _largest_error(gradients, expected)
        routes = "; ".join(
            f"{key}: {parts.summary[key]}" for key in ("image tower", "text tower") if key in parts.summary
        )
        if not error <= _TOLERANCE:
            return Finding("failed", f"the gradient of {name} differs from the plain path's by {error:.1e}")
        if not abs(loss - plain_loss) <= _TOLERANCE * abs(plain_loss):
            return Finding("failed", f"the loss is {loss:.6g}, but {plain_loss:.6g} on the plain path")
        if not has_moved:
            return Finding("failed", "the optimizer left the weights as they were, or made them infinite")
        text = f"the gradients equal the plain path's to {error:.1e}" + (f" ({routes})" if routes else "")
        return Finding("ok", text, figures={"gradient_error": error})

    def _plan(self, changes: RawOptions, world: World, world_size: int) -> RunPlan:
        config = with_little_data(self._config, world).model_copy(update=changes)
        return plan_run(config, find_recipe(config), RunFolder.of(config), world, world_size)

    def _first_step(self, changes: RawOptions, world: World) -> tuple[BuiltRun, list[Batch]]:
        plan = self._plan(changes, world, world.size)
        parts = build_run(plan, world)
        parts.method.objective.eval()  # the fast paths draw other dropout masks
        for module in parts.method.objective.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass for these in evaluation mode
                module.train().dropout = 0.0
        with _loader_of(plan, parts.method.transform, world) as loader:
            loaded = [loader.load((0, rows)).batch for rows in plan.micro_rows_at(0, world.rank)]
        return parts, [{name: tensor.to(world.device) for name, tensor in batch.items()} for batch in loaded]


@contextmanager
def _loader_of(plan: RunPlan, transform: Transform, world: World) -> Iterator[StepLoader]:
    try:
        yield StepLoader(plan.data.source, plan.sampler(world), transform, naflex=plan.naflex)
    finally:
        cancel_background()


def _cores_of_node() -> int:
    """That this job's ranks share."""
    return int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or usable_cores()


def _plain_gradients(parts: BuiltRun, batches: list[Batch], world: World) -> tuple[float, dict[str, Tensor]]:
    """By autograd alone: every graph is kept, and each rank differentiates the whole batch's dense loss."""
    objective, grad_cache = parts.method.objective, parts.update.grad_cache
    batches = list(map(grad_cache.prepare, batches))
    outputs = [grad_cache.forward(batch, 0, number) for number, batch in enumerate(batches)]
    joint, terms = torch.zeros((), device=world.device), torch.zeros((), device=world.device)
    if objective.has_joint_loss:
        own = {name: torch.cat([each.features[name] for each in outputs]) for name in outputs[0].features}
        everyones = world.gather({name: feature.detach().cpu() for name, feature in own.items()})
        everyones[world.rank] = own
        features = {name: torch.cat([each[name].to(world.device) for each in everyones]) for name in own}
        with dense_losses():
            joint = objective.joint_loss(features, range(len(next(iter(features.values())))))
    for name in outputs[0].sums:
        count = sum(world.gather(sum(float(objective.counts(batch)[name]) for batch in batches)))
        terms = terms + sum(each.sums[name] for each in outputs) / (count or 1)
    (joint + terms).backward()
    gradients = {
        name: world.sum(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).cpu()
        for name, parameter in parts.state.weights.parameters().items()
        if parameter.requires_grad
    }
    return joint.item() + sum(world.gather(terms.item())), gradients


def _one_update(parts: BuiltRun, batches: list[Batch]) -> tuple[float, dict[str, Tensor], bool]:
    """The loss, the gradients, and whether the weights moved to finite values."""
    gradients: dict[str, Tensor] = {}

    def trained() -> dict[str, Tensor]:
        return {name: each for name, each in parts.state.weights.parameters().items() if each.requires_grad}

    def keep_gradients(_step: int, _scale: Tensor | None) -> None:
        gradients.update(
            {name: whole_tensor(p.grad).cpu().clone() for name, p in trained().items() if p.grad is not None}
        )

    def sizes() -> Tensor:
        return torch.stack([whole_tensor(each.detach()).double().norm().cpu() for each in trained().values()])

    before = sizes()
    loss = replace(parts.update, watch=keep_gradients)(batches, 0, 1e-4)["loss"].item()
    after = sizes()
    return loss, gradients, bool(after.isfinite().all()) and not after.equal(before)


def _largest_error(gradients: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[float, str]:
    """Relative, and its parameter. A gradient that is zero but for rounding is judged against the whole."""
    floor = 1e-2 * math.hypot(*(float(each.norm()) for each in expected.values())) or 1
    errors = {
        name: float((gradients.get(name, 0) - each).norm()) / max(float(each.norm()), floor)
        for name, each in expected.items()
    }
    name = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    return errors[name], name
