"""Choosing the micro-batch, what is recomputed and what is kept, so that a step fits in every rank's memory."""

import bisect
import os
import socket
from collections.abc import Callable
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
from clipmill.options.import_paths import is_import_path
from clipmill.recipes.recipe import Recipe
from clipmill.run.memory_estimate import GIB, MemoryModel
from clipmill.terminal import log

# What a step may fill. A GPU's allocator fragments; a host also runs loaders and other programs.
_USABLE_SHARE = {"cuda": 0.85, "cpu": 0.6}
# Memory that is merely spare is used with more caution, since other programs may want it.
_SPARE_SHARE = {"cuda": 0.7, "cpu": 0.5}
# Accumulation costs no more than recomputing does, until the micro-batch is too small to keep a device busy.
_SMALLEST_EFFICIENT_MICRO_BATCH = 16
_RECOMPUTED_SHARES = [eighths / 8 for eighths in range(1, 9)]


@dataclass(frozen=True)
class Memory:
    """In bytes, for each rank."""

    estimated: int
    present: int

    def describe(self) -> str:
        return f"about {self.estimated / GIB:,.1f} GiB per rank, of {self.present / GIB:,.1f} GiB"


def fit_batch(
    config: CommonOptions, recipe: Recipe, world: World, world_size: int, stored: RunFacts | None
) -> tuple[BatchSplit, Memory]:
    """The same on all ranks. A resumed run keeps its `stored` split where it can, and with it its bits."""
    kind = world.device.type
    present = int(config.device_memory * GIB) if config.device_memory else _smallest_memory(world)
    need = MemoryModel(world.on_main(lambda: _footprint(config, recipe, kind)), config, kind, present).peak
    # A micro-batch that the user chose gets the benefit of the doubt.
    usable = present * (1 if config.batch_size else _USABLE_SHARE[kind])
    split = _split_that_fits(config, world_size, lambda split: need(split) <= usable)
    if split.recompute and not config.grad_checkpointing and need(split) >= need(replace(split, recompute=False)):
        split = replace(split, recompute=False)  # this model cannot recompute
    if recipe.has_joint_loss:
        split = _using_spare_memory(split, config, lambda split: need(split) <= present * _SPARE_SHARE[kind])
    if (earlier := _split_to_keep(stored, config, world_size)) and need(earlier) <= max(present, need(split)):
        split = earlier
    if need(split) > present:
        cure = "Lower --batch-size" if split.largest_micro_batch > 1 else "Pass --fsdp, and use more ranks"
        log.warning(f"A step may not fit in memory: it needs {Memory(need(split), present).describe()}. {cure}.")
    return split, Memory(need(split), present)


def _split_that_fits(config: CommonOptions, world_size: int, fits: Callable[[BatchSplit], bool]) -> BatchSplit:
    """With as few micro-batches as fit. Blocks are recomputed only if those would be too small, and as few as do."""
    asked = BatchSplit.choose(resolved(config.global_batch_size), world_size, config.batch_size, config.accum_freq)
    asked = replace(asked, recompute=bool(config.grad_checkpointing))
    most = asked.micro_batches if config.batch_size else asked.global_size // world_size
    counts = range(asked.micro_batches, most)
    candidates = [asked]
    if config.grad_checkpointing is None:
        candidates += [replace(asked, recompute=True, recomputed_share=share) for share in _RECOMPUTED_SHARES]
    for candidate in candidates:
        splits = partial(_with_micro_batches, candidate)
        split = splits(counts.start + bisect.bisect_left(counts, True, key=lambda count: fits(splits(count))))
        if fits(split) and split.largest_micro_batch >= min(_SMALLEST_EFFICIENT_MICRO_BATCH, asked.largest_micro_batch):
            break
    return split


def _with_micro_batches(split: BatchSplit, count: int) -> BatchSplit:
    return replace(split, micro_batches=count)


def _using_spare_memory(split: BatchSplit, config: CommonOptions, fits: Callable[[BatchSplit], bool]) -> BatchSplit:
    """First for the output of frozen blocks, which is small for the time that it saves, and then for whole graphs."""
    count = split.micro_batches
    split = replace(split, kept_graphs=min(count, config.kept_graphs or 1))
    if is_import_path(config.recipe):  # its objective may need any amount more than the model alone
        return split

    def with_prefixes(prefixes: int) -> BatchSplit:
        return replace(split, cached_prefixes=prefixes)

    def with_graphs(graphs: int) -> BatchSplit:
        return replace(split, kept_graphs=graphs, cached_prefixes=min(split.cached_prefixes, count - graphs))

    def most(choices: range, choose: Callable[[int], BatchSplit]) -> BatchSplit:
        return choose(choices[bisect.bisect_left(choices[1:], True, key=lambda n: not fits(choose(n)))])

    split = most(range(count - split.kept_graphs + 1), with_prefixes)
    return split if config.kept_graphs else most(range(1, count + 1), with_graphs)


def _footprint(config: CommonOptions, recipe: Recipe, device_type: str) -> Footprint:
    own_skeleton = partial(recipe.own_model.build_skeleton, config) if recipe.own_model else None
    of_model = measure_footprint(config, config.cache_dir, own_skeleton, device_type)
    return recipe.footprint(config, of_model) if recipe.footprint else of_model


def _split_to_keep(stored: RunFacts | None, config: CommonOptions, world_size: int) -> BatchSplit | None:
    """The earlier launch's, if nothing that chose it has changed."""
    names = ("global_batch_size", "batch_size", "accum_freq", "grad_checkpointing", "kept_graphs", "device_memory")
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
