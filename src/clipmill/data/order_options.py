"""The options that define the order of the data. A first launch chooses those left open, and later ones keep them."""

import os
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from clipmill.data.lane_sampler import FIRST_BLOCK, LANES_PER_RANK
from clipmill.data.training_data import TrainingData
from clipmill.options.base import RawOptions, resolved
from clipmill.options.common import CommonOptions
from clipmill.options.per_source import value_by_source
from clipmill.sources.lanes import LaneSource
from clipmill.storage.node_cache import NodeCache
from clipmill.terminal import log

Config = TypeVar("Config", bound=CommonOptions)

_LANES_OF_ONE_RANK = 16
USUAL_BLOCK = 8192
_LARGEST_USUAL_BLOCK = 100_000
_USUAL_RANKS_ON_A_NODE = 8
_SHARE_OF_THE_CACHE = 0.8


def with_stored_order(config: Config, stored: RawOptions) -> Config:
    """`stored` is the options of the run's checkpoint. Call this before the data is opened."""
    count = len((config.train_data or "").split("::"))
    before, given = (stored.get("data_order", "legacy") or "").split("::"), (config.data_order or "").split("::")
    changes = {name: stored.get(name) for name in ("lanes", "shuffle_block") if getattr(config, name) is None}
    if len(before) in (1, count) and len(given) in (1, count):
        pairs = zip(given * (count // len(given)), before * (count // len(before)), strict=True)
        changes["data_order"] = _joined([own or earlier for own, earlier in pairs]) or None
    return config.model_copy(update=changes)


def with_earlier_order(config: Config, earlier: RawOptions) -> Config:
    """After a change on the way. The sources that stay keep their order, unless --stream has changed."""
    orders = value_by_source({"data_order": "legacy", **earlier}, "data_order")
    kept = [orders.get(name, "") for name in (config.train_data or "").split("::")]
    order = "::".join(kept) if config.stream == earlier.get("stream") else None
    return with_stored_order(config, {**earlier, "data_order": order})


def with_chosen_order(config: Config, data: TrainingData, world_size: int) -> Config:
    """The global batch size must be known."""
    in_lanes = [source for source in data.lane_sources if source]
    is_legacy = "legacy" in (config.data_order or "")
    orders = ["lanes" if source else "legacy" if is_legacy else "indexed" for source in data.lane_sources]
    config = config.model_copy(update={"data_order": _joined(orders)})
    if not in_lanes:
        return config
    lanes = config.lanes or usual_lanes(world_size)
    on_a_node = -(-min(lanes, resolved(config.global_batch_size)) // _nodes(world_size))
    room = _SHARE_OF_THE_CACHE * NodeCache(config.shard_cache, config.shard_cache_gb).max_bytes
    block = config.shuffle_block or min(_LARGEST_USUAL_BLOCK, max(USUAL_BLOCK, *map(_mean_count, in_lanes)))
    while not config.shuffle_block and _held_bytes(in_lanes, on_a_node, block) > room:
        if block // 2 < min(FIRST_BLOCK, *map(_mean_count, in_lanes)):
            break
        block //= 2
    if (needed := _held_bytes(in_lanes, on_a_node, block)) > room:
        log.warning(
            f"The {on_a_node} lanes of a node may need {needed / _SHARE_OF_THE_CACHE / 1e9:.3g} GB of shards at once. "
            "With a smaller cache, some are read twice. Raise --shard-cache-gb, or start with fewer --lanes."
        )
    return config.model_copy(update={"lanes": lanes, "shuffle_block": block})


def usual_lanes(world_size: int) -> int:
    return LANES_PER_RANK * world_size if world_size > 1 else _LANES_OF_ONE_RANK


def cache_indexed_shards(config: CommonOptions, data: TrainingData, total_samples: int, world_size: int) -> None:
    """Remote shards that are read by position are kept if they all fit, and a node would read them more than once."""
    if not data.remote_pools:
        return
    cache, size = (
        NodeCache(config.shard_cache, config.shard_cache_gb),
        sum(pool.total_bytes for pool in data.remote_pools),
    )
    is_asked = bool(config.shard_cache or config.shard_cache_gb)
    repeats = total_samples > _nodes(world_size) * sum(map(len, data.remote_pools))
    room = cache.max_bytes * (1 - _SHARE_OF_THE_CACHE if any(data.lane_sources) else 1)
    if size <= room and (is_asked or repeats):
        for pool in data.remote_pools:
            pool.node_cache = cache
    elif is_asked:
        log.info(f"note: the {size / 1e9:.3g} GB of indexed shards do not fit in --shard-cache-gb, and are not kept.")


def _joined(orders: Sequence[str]) -> str:
    return orders[0] if len(set(orders)) == 1 else "::".join(orders)


def _nodes(world_size: int) -> int:
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    return -(-world_size // max(1, int(stated) if stated.isdecimal() else _USUAL_RANKS_ON_A_NODE))


def _mean_count(source: LaneSource) -> int:
    return -(-len(source) // int(np.count_nonzero(np.diff(source.first_numbers))))


def _held_bytes(sources: Sequence[LaneSource], lanes: int, block: int) -> float:
    """Each lane has a block in use and the next one coming, and neither end is at the end of a shard."""
    total = 0.0
    for source in (each for each in sources if each.found.is_copied):
        sizes = source.found.shards.files["size"][np.diff(source.first_numbers) > 0].clip(min=0)
        total += min(sizes.sum(), lanes * (2 * block / _mean_count(source) + 1) * sizes.mean())
    return total
