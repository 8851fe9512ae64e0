"""Choosing the micro-batch and activation checkpointing, so that a step fits in every rank's memory."""

import bisect
import os
import socket
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from clipmill.checkpoint.contents import RunFacts
from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.models.footprint import Footprint, measure_footprint
from clipmill.options.base import resolved
from clipmill.options.common import CommonOptions
from clipmill.recipes.recipe import Recipe
from clipmill.terminal import log

GIB = 1 << 30
# What a step may fill. A GPU's allocator fragments; a host also runs loaders and other programs.
_USABLE_SHARE = {"cuda": 0.85, "cpu": 0.6}
# A micro-batch that the user chose gets the benefit of the doubt.
_OVERESTIMATE = 1.25
_LIBRARIES_AND_TILES = GIB
# Autocast halves the matrix products' tensors, but not those of the norms and the residual stream.
_LOW_PRECISION_SHARE = 0.65
# Accumulation costs no more than recomputing does, until the micro-batch is too small to keep a device busy.
_SMALLEST_EFFICIENT_MICRO_BATCH = 16


@dataclass(frozen=True)
class Memory:
    """In bytes, for each rank."""

    estimated: int
    present: int

    def describe(self) -> str:
        return f"about {self.estimated / GIB:,.1f} GiB a rank, of {self.present / GIB:,.1f} GiB"


def fit_batch(
    config: CommonOptions, recipe: Recipe, world: World, world_size: int, stored: RunFacts | None
) -> tuple[BatchSplit, Memory]:
    """The same on all ranks. A resumed run keeps its `stored` split where it can, and with it its bits."""
    asked = BatchSplit.choose(resolved(config.global_batch_size), world_size, config.batch_size, config.accum_freq)
    asked = replace(asked, recompute=bool(config.grad_checkpointing))
    present = int(config.device_memory * GIB) if config.device_memory else _smallest_memory(world)
    footprint = world.on_main(lambda: _footprint(config, recipe))

    def need(split: BatchSplit) -> int:
        return estimate_bytes(footprint, split, config)

    def fitted(split: BatchSplit) -> BatchSplit:
        """With as few micro-batches as fit, or failing that as many as are allowed."""
        most = split.micro_batches if config.batch_size else split.global_size // world_size
        counts = range(split.micro_batches, most)
        fitting = bisect.bisect_left(counts, True, key=lambda n: need(replace(split, micro_batches=n)) <= usable)
        return replace(split, micro_batches=split.micro_batches + fitting)

    usable = present * (_OVERESTIMATE if config.batch_size else _USABLE_SHARE[world.device.type])
    split = fitted(asked)
    is_cramped = split.largest_micro_batch < min(_SMALLEST_EFFICIENT_MICRO_BATCH, asked.largest_micro_batch)
    recomputing = replace(split, recompute=True)
    if config.grad_checkpointing is None and (is_cramped or need(split) > usable) and need(recomputing) < need(split):
        split = fitted(replace(asked, recompute=True))
    if (earlier := _split_to_keep(stored, config, world_size)) and need(earlier) <= max(present, usable):
        split = earlier
    if need(split) > max(present, usable):
        cure = "Lower --batch-size" if split.largest_micro_batch > 1 else "Pass --fsdp, and use more ranks"
        log.warning(f"A step may not fit in memory: it needs {Memory(need(split), present).describe()}. {cure}.")
    return split, Memory(need(split), present)


def estimate_bytes(footprint: Footprint, split: BatchSplit, config: CommonOptions) -> int:
    """At the peak of a step. It errs upwards where captions are short, or towers are fast."""
    is_low = config.precision != "fp32"
    # The weights; and for those that train the gradients, two moments and the average.
    state = 4 * footprint.parameters + (16 if config.ema_decay else 12) * footprint.trainable
    if config.fsdp:  # evaluation gathers the whole weights
        state = min(state, state // split.world_size + 4 * footprint.parameters)
    kept: float = footprint.kept * 1.1  # the backward pass holds one block's gradients too
    if split.recompute:
        kept = min(kept, footprint.kept_if_recomputed + footprint.kept * 0.1)
    activations = split.largest_micro_batch * kept * (_LOW_PRECISION_SHARE if is_low else 1)
    cast_weights = 2 * footprint.parameters if is_low and not split.recompute else 0
    # This step's pictures and the next one's, in bytes; and both towers' features, gathered, with their gradients.
    pictures = 2 * len(split.rows(0)) * footprint.input_values * (4 if config.aug_cfg.use_timm else 1)
    features = 6 * 2 * 4 * split.global_size * footprint.embedding_width
    teaching = 0
    if teacher := footprint.teacher:  # it keeps no activations, but holds one block's at a time
        teaching = 6 * teacher.parameters + split.largest_micro_batch * teacher.kept // 20
    return int(state + cast_weights + activations + pictures + features + teaching + _LIBRARIES_AND_TILES)


def _footprint(config: CommonOptions, recipe: Recipe) -> Footprint:
    own_skeleton = partial(recipe.own_model.build_skeleton, config) if recipe.own_model else None
    of_model = measure_footprint(config, config.cache_dir, own_skeleton)
    return recipe.footprint(config, of_model) if recipe.footprint else of_model


def _split_to_keep(stored: RunFacts | None, config: CommonOptions, world_size: int) -> BatchSplit | None:
    """The earlier launch's, if nothing that chose it has changed."""
    names = ("global_batch_size", "batch_size", "accum_freq", "grad_checkpointing", "device_memory")
    if stored is None or any(stored.config.get(name) != getattr(config, name) for name in names):
        return None
    return BatchSplit(**stored.batch) if stored.batch["world_size"] == world_size else None


def _smallest_memory(world: World) -> int:
    """Totals, not what is free at this moment, so that the same machines make the same choice."""
    if world.device.type == "cuda":
        properties = torch.cuda.get_device_properties(world.device)
        own = str(properties.uuid), properties.total_memory
    else:
        own = socket.gethostname(), _host_memory()
    everyones = world.gather(own)
    return min(total // everyones.count((name, total)) for name, total in set(everyones))


def _host_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    # A container or a SLURM job has a limit of its own, somewhere above its control group.
    membership, root = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for level in (group, *group.parents):
            for file in (root / level / "memory.max", root / "memory" / level / "memory.limit_in_bytes"):
                if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdecimal():
                    limits.append(int(limit))
    return min(limits)
