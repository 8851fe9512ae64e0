"""Choosing the frozen parts whose outputs a run caches, and naming their tables."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor, nn

from clipmill.distributed import World
from clipmill.engine.fsdp import whole_tensor
from clipmill.engine.precision import autocast, compute_dtype
from clipmill.models.built_model import BuiltModel
from clipmill.options.base import changed_among
from clipmill.options.import_paths import is_import_path
from clipmill.options.model import FEATURE_CACHE_OPTIONS
from clipmill.run.plan import RunPlan
from clipmill.storage.feature_cache import FeatureCache
from clipmill.storage.node_cache import NoRoomError, name_for
from clipmill.towers.frozen_part import Caching, FrozenPart

_LEAST_HIT_SHARE = 0.1
_MOST_CAPTIONS_OF_A_SAMPLE = 8  # on average. It sizes only the table of offsets


@dataclass(frozen=True)
class _Choice:
    part: FrozenPart
    output: Tensor  # for one sample
    entries: int  # that the run is expected to make, with one caption for each sample

    @property
    def size(self) -> int:
        return self.entries * self.output.nbytes


class CachedFeatures:
    """Every rank makes this, once the model is on its device and before it is sharded."""

    def __init__(self, parts: Sequence[FrozenPart], plan: RunPlan, built: BuiltModel, world: World) -> None:
        self._plan, self._built, self._world = plan, built, world
        self._is_sharded = plan.config.fsdp and world.is_distributed
        self._one_by_one = world.device.type == "cpu" and not self._is_sharded
        self._cache = FeatureCache(plan.config.feature_cache, plan.config.feature_cache_gb)
        self._chosen: list[_Choice] = []
        self.summary: dict[str, str] = {}
        if plan.config.cache_features is False:
            return
        for part in parts:
            self.summary[f"{part.side} cache"] = self._consider(part)
        if self._chosen:
            self.summary["feature cache"] = self._describe_folder()
        elif not parts and (plan.config.views or changed_among(plan.config, FEATURE_CACHE_OPTIONS)):
            self.summary["feature cache"] = "off: this run has no frozen part that can be cached"

    def start(self) -> None:
        """Every rank calls this, once the weights are in place."""
        if not self._chosen:
            return
        model, cache = self._built.model, self._cache
        weights = _digest([(name, each) for name, each in model.named_parameters() if not each.requires_grad])
        capacity = cache.max_bytes
        with suppress(OSError, NoRoomError):  # the first write says why
            capacity = cache.capacity()
        for choice in self._chosen:
            part, output = choice.part, choice.output
            # The smaller table saves more work for its bytes, so it keeps the room that it needs.
            reserved = sum(other.size * 5 // 4 for other in self._chosen if other.size < choice.size)
            inputs = _MOST_CAPTIONS_OF_A_SAMPLE if part.side == "text" else self._plan.config.views or 1
            most_keys, most_bytes = inputs * len(self._plan.data.source), max(capacity // 2, capacity - reserved)
            table = cache.table(self._name_of(choice, weights), output.nbytes, most_keys, most_bytes)
            part.use(Caching(table, tuple(output.shape), output.dtype, self._one_by_one, self._is_sharded))
        with suppress(OSError, NoRoomError):
            cache.trim()

    def _consider(self, part: FrozenPart) -> str:
        """Returns its line of the summary."""
        plan, config = self._plan, self._plan.config
        views = (config.views or 1) if part.side == "image" else 1
        # A visit takes one of the views at random.
        made = [min(passes, views * (1 - (1 - 1 / views) ** passes)) for passes in plan.source_passes]
        entries = math.ceil(sum(size * each for size, each in zip(plan.data.sizes, made, strict=True)))
        if not config.cache_features and (reason := self._reason_against(part, entries)):
            return f"off: {reason}"
        output, obstacle = self._try(part)
        if obstacle := next(filter(None, self._world.gather(obstacle)), None):
            return f"off: {obstacle}"
        choice = _Choice(part, output, entries)
        if part.side == "image" and not config.views:
            if _LEAST_HIT_SHARE * choice.size > self._cache.max_bytes:
                return f"off: even with --views 1 it would take {_size(choice.size)}, far over --feature-cache-gb"
            return (
                f"off. With --views 1, the {part.name} would run once for each image, not {plan.passes:.3g} times. "
                f"That fixes the augmentation, and takes {_size(choice.size)} on disk for each view"
            )
        if not config.cache_features and _LEAST_HIT_SHARE * choice.size > self._cache.max_bytes:
            return f"off: it would take {_size(choice.size)}, far over --feature-cache-gb"
        self._chosen.append(choice)
        return f"outputs of the {part.name}, {_size(output.nbytes)} each: about {_size(choice.size)}"

    def _reason_against(self, part: FrozenPart, entries: int) -> str | None:
        """Those that --cache-features overrules."""
        plan, config = self._plan, self._plan.config
        if entries > (1 - _LEAST_HIT_SHARE) * plan.samples_in_this_order:
            return f"too few inputs repeat in {plan.passes:.3g} epoch(s)"
        if is_import_path(config.recipe):
            return "a recipe of your own may read the batch's inputs. If it does not, pass --cache-features"
        if part.side == "image" and plan.ramp:
            return "the augmentation ramp (--aug-ramp-start) changes the images from step to step"
        if not self._one_by_one and (config.deterministic or self._world.device.type == "cpu"):
            return "a resumed run would not be bit-identical. To accept that, pass --cache-features"
        return None

    def _try(self, part: FrozenPart) -> tuple[Tensor, str | None]:
        """One sample's output in training, and why it would not be the same every time. Leaves the model as it was."""
        device, examples = self._world.device, self._built.stock_towers()[part.side].examples()
        batch = {name: tensor.to(device) for name, tensor in part.collate.inner(examples).items()}
        buffers = {buffer: buffer.clone() for buffer in part.module.buffers()}
        drawn = _random_state(device)
        with autocast(device, compute_dtype(self._plan.config.precision)), torch.compiler.set_stance("force_eager"):
            outputs = part.compute(batch)
        moved = [buffer.copy_(before) for buffer, before in buffers.items() if not buffer.equal(before)]
        obstacle = None
        if outputs.requires_grad:
            obstacle = f"something in or before the {part.name} trains"
        elif _random_state(device) != drawn:
            obstacle = f"there is dropout in the {part.name}"
        elif moved or any(map(_has_no_statistics, part.module.modules())):
            cure = "" if self._plan.config.lock_image_freeze_bn_stats else ". See --lock-image-freeze-bn-stats"
            obstacle = f"BatchNorm in the {part.name} uses each batch's statistics{cure}"
        return outputs[0].detach(), obstacle

    def _name_of(self, choice: _Choice, weights: str) -> str:
        """Covers all but the input that an output depends on. It has the data too, so that stale inputs can go."""
        part, config, built = choice.part, self._plan.config, self._built
        stock = built.stock_towers()[part.side]
        libraries = sorted({type(module).__module__.partition(".")[0] for module in part.module.modules()})
        return name_for(
            (part.side, part.name, config.fast_towers, choice.output.shape, choice.output.dtype),
            (weights, _digest([*part.module.named_buffers(), ("examples", stock.examples())])),
            json.dumps([built.architecture, built.preprocess], sort_keys=True, default=str),
            (compute_dtype(config.precision), self._world.device.type, self._one_by_one and torch.get_num_threads()),
            [getattr(sys.modules.get(name), "__version__", None) for name in ("clipmill", "torch", *libraries)],
            self._plan.data.describe()["fingerprint"],
            part.side == "image" and (config.aug_cfg, config.scaled_decoding, config.blur_field),
        )

    def _describe_folder(self) -> str:
        path, needed = self._cache.folder.path, sum(choice.size for choice in self._chosen)
        try:
            capacity = self._cache.capacity()
        except (OSError, NoRoomError) as error:
            return f"{path}, which cannot be used ({error}). See --feature-cache"
        line = f"about {_size(needed)} on disk in {path}, whose limit is {_size(capacity)}"
        if needed > capacity:
            line += f", so only {capacity / needed:.0%} is kept. See --feature-cache and --feature-cache-gb"
        return line


def _digest(tensors: Sequence[tuple[str, Tensor]]) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in tensors:
        digest.update(name.encode())
        digest.update(whole_tensor(tensor.detach()).cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _random_state(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]


def _has_no_statistics(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", None) is False


def _size(count: int) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit:
            return f"{count / unit:,.1f}".removesuffix(".0") + f" {name}"
    return f"{count} bytes"
