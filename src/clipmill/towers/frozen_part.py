"""A frozen part of a model, whose output for each sample can come from the feature cache.

The loader hashes each sample's input and looks it up, and collates only the misses for the part. So the shapes are
known on the host, which never waits for the device. The ranks need not agree on their hits.
"""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clipmill.contracts import Batch
from clipmill.options.base import RawOptions
from clipmill.storage.feature_cache import KEY_BYTES, FeatureTable
from clipmill.storage.node_cache import NoRoomError, in_background
from clipmill.terminal import log
from clipmill.towers.normalize import in_compute_dtype
from clipmill.towers.text_batches import without_unused_slots
from clipmill.towers.tower import Collate, Side

_BATCH_SIZES = 8  # for the misses, since cuDNN tunes and torch compiles for each size anew
_MOST_WAITING_WRITES = 8


@dataclass(frozen=True)
class Caching:
    table: FeatureTable
    shape: tuple[int, ...]  # of one sample's output
    dtype: torch.dtype
    # The last bits of an output depend on the batch around it. Without one, a hit has the very bits of a miss.
    one_by_one: bool
    is_sharded: bool  # if so, every rank must call the part's blocks once, whether or not it has misses


class CachedCollate:
    """The part's own collation until there is a cache. It holds no weights, so loaders can run it.

    With a cache, each name begins with the side. `hits` has the bytes of the outputs that were found, `keys` those of
    the misses, and `<n>/` comes before each batch of misses. `order` gives each sample's row among hits and misses.
    """

    def __init__(self, side: Side, inner: Collate) -> None:
        self.side, self.inner = side, inner
        self.caching: Caching | None = None

    def __call__(self, inputs: Sequence[Tensor] | Tensor) -> Batch:
        if self.caching is None:
            return self.inner(inputs)
        samples = [sample.contiguous() for sample in inputs]
        keys = [xxhash.xxh3_128_digest(sample.numpy().data) for sample in samples]
        distinct = dict(zip(keys, samples, strict=True))
        hits = self.caching.table.read(distinct)
        misses = {key: sample for key, sample in distinct.items() if key not in hits}
        rows = {key: row for row, key in enumerate([*hits, *misses])}
        batch = {
            "hits": _byte_rows(list(hits.values()), self.caching.table.value_bytes),
            "keys": _byte_rows(list(misses), KEY_BYTES),
            "order": torch.tensor([rows[key] for key in keys]),
        }
        for number, part in enumerate(self._batches_of(list(misses.values()), samples, self.caching)):
            batch |= {f"{number}/{name}": tensor for name, tensor in part.items()}
        return {f"{self.side}/{name}": tensor for name, tensor in batch.items()}

    def _batches_of(self, misses: list[Tensor], samples: list[Tensor], caching: Caching) -> list[Batch]:
        if caching.one_by_one:
            return [without_unused_slots(self.inner(sample[None])) for sample in misses]
        unit = math.ceil(len(samples) / _BATCH_SIZES)
        size = max(caching.is_sharded, min(len(samples), math.ceil(len(misses) / unit) * unit))
        return [self.inner(torch.stack([*misses, *samples][:size]))] if size else []


class FrozenPart:
    """Called on a batch from its `collate`, it gives what `compute` would: a row for each sample."""

    def __init__(
        self, side: Side, name: str, module: nn.Module, collate: Collate, compute: Callable[[Batch], Tensor]
    ) -> None:
        """`module` has the part's buffers. `name` tells it from the module's other possible parts."""
        self.side, self.name, self.module, self.compute = side, name, module, compute
        self.collate = CachedCollate(side, collate)
        self._writer: _Writer | None = None

    def use(self, caching: Caching) -> None:
        """Before the loader starts."""
        self.collate.caching, self._writer = caching, _Writer(caching.table)

    def is_cached_in(self, batch: Batch) -> bool:
        return f"{self.side}/order" in batch

    def __call__(self, batch: Batch) -> Tensor:
        caching, writer = self.collate.caching, self._writer
        if not (caching and writer and self.is_cached_in(batch)):
            return self.compute(batch)
        hits, keys, order = (batch[f"{self.side}/{name}"] for name in ("hits", "keys", "order"))
        rows = [hits.view(caching.dtype).unflatten(1, caching.shape)] if len(hits) else []
        with torch.no_grad(), ExitStack() as modes:
            if caching.one_by_one:
                modes.enter_context(torch.compiler.set_stance("force_eager"))  # each caption has its own length
                modes.enter_context(_CastWeightsOnce())
            outputs = [self.compute(part) for part in self._batches_of_misses(batch)]
        if len(keys):
            rows.append(torch.cat(outputs)[: len(keys)].to(caching.dtype))
            writer.add(keys, rows[-1].flatten(1).contiguous().view(torch.uint8))
        return (rows[0] if len(rows) == 1 else torch.cat(rows)).index_select(0, order)

    def _batches_of_misses(self, batch: Batch) -> list[Batch]:
        parts: dict[str, Batch] = {}
        for name, tensor in batch.items():
            match name.split("/", 2):
                case [self.side, number, inner]:
                    parts.setdefault(number, {})[inner] = tensor
        return list(parts.values())


class _CastWeightsOnce(TorchFunctionMode):
    """Autocast remembers only the weights that train, and would cast the others again for every sample."""

    def __init__(self) -> None:
        super().__init__()
        self._cast = cache(in_compute_dtype)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: RawOptions | None = None
    ) -> object:
        if func is F.linear:
            args = [self._cast(each) if isinstance(each, nn.Parameter) else each for each in args]
        return func(*args, **(kwargs or {}))


class _Writer:
    """A GPU's outputs are copied and written in the background, and are dropped if the disk cannot keep up."""

    def __init__(self, table: FeatureTable) -> None:
        self._table = table
        self._places = threading.Semaphore(_MOST_WAITING_WRITES)
        self._has_failed = False

    def add(self, keys: Tensor, values: Tensor) -> None:
        if not values.is_cuda:
            self._write(keys, values)
        elif self._places.acquire(blocking=False):
            keys, values = keys.to("cpu", non_blocking=True), values.to("cpu", non_blocking=True)
            copied = torch.cuda.Event(blocking=True)
            copied.record()
            in_background(partial(self._write_when, copied, keys, values))
        else:
            self._note_once("cannot be written as fast as the GPU computes")

    def _write_when(self, copied: torch.cuda.Event, keys: Tensor, values: Tensor) -> None:
        try:
            copied.synchronize()
            self._write(keys, values)
        finally:
            self._places.release()

    def _write(self, keys: Tensor, values: Tensor) -> None:
        entries = {key.tobytes(): value.data for key, value in zip(keys.numpy(), values.numpy(), strict=True)}
        try:
            self._table.write(entries)
        except (OSError, NoRoomError) as error:
            self._note_once(f"accepts no more entries ({error})")

    def _note_once(self, trouble: str) -> None:
        if not self._has_failed:
            log.info(
                f"note: the feature cache {self._table.path.parent} {trouble}, so some features are computed again. "
                "See --feature-cache and --feature-cache-gb."
            )
        self._has_failed = True


def _byte_rows(rows: Sequence[bytes | memoryview], width: int) -> Tensor:
    table = np.empty((len(rows), width), np.uint8)
    for row, data in zip(table, rows, strict=True):
        row[:] = np.frombuffer(data, np.uint8)
    return torch.from_numpy(table)
