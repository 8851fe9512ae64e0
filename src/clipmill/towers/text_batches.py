"""Packing captions into rows or buckets, so that the text tower does next to no work on padding.

Runs in the loader: the shapes depend on the data, and the device is never asked for them.
"""

import numpy as np
import torch
from torch import Tensor

from clipmill.contracts import Batch

_BUCKET_STEP = 8


def pack_captions(tokens: Tensor, end_token: int | None) -> Batch:
    """Cut each caption after its pooled token: the first `end_token`, or without one the highest token.

    The rows are as long as the context. `positions` restarts at 0 with each caption, and is 0 in unused
    slots; `pooled` holds each caption's last slot in the flattened rows.
    """
    padded, order = _without_repeats(tokens.numpy())
    count, context = padded.shape
    lengths = (padded if end_token is None else padded == end_token).argmax(axis=1) + 1
    starts, rows = _place(lengths.tolist(), context)
    captions, positions = np.nonzero(np.arange(context) < lengths[:, None])
    slots = starts[captions] + positions
    packed = np.zeros((2, min(count, _round_up(rows)) * context), dtype=np.int64)
    packed[0, slots], packed[1, slots] = padded[captions, positions], positions
    packed_tokens, packed_positions = torch.from_numpy(packed).view(2, -1, context)
    pooled = torch.from_numpy((starts + lengths - 1)[order])
    return {"tokens": packed_tokens, "positions": packed_positions, "pooled": pooled}


def without_unused_slots(batch: Batch) -> Batch:
    """Cuts the row of a single packed caption to its length. Any other batch of one sample stays as it is."""
    if "pooled" not in batch:
        return batch
    return batch | {name: batch[name][:, : int(batch["pooled"]) + 1] for name in ("tokens", "positions")}


def distinct_captions(tokens: Tensor) -> Batch:
    """For a tower that must see its padding. `order` gives each caption's row of `tokens`."""
    distinct, order = _without_repeats(tokens.numpy())
    return {"tokens": torch.from_numpy(distinct), "order": torch.tensor(order)}


def _without_repeats(padded: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Captions made from class names are mostly repeats, which can share one pass. Others are left as they are."""
    places: dict[bytes, int] = {}
    order = [places.setdefault(caption.tobytes(), len(places)) for caption in padded]
    if 2 * len(places) > len(padded):
        return padded, list(range(len(padded)))
    return padded[np.unique(order, return_index=True)[1]], order


def _place(lengths: list[int], context: int) -> tuple[np.ndarray, int]:
    """Fill each row with the longest captions that still fit. Returns each caption's first slot, and the rows used."""
    waiting: list[list[int]] = [[] for _ in range(context + 1)]
    for caption, length in enumerate(lengths):
        waiting[length].append(caption)
    starts = np.empty(len(lengths), dtype=np.int64)
    rows = placed = 0
    while placed < len(lengths):
        used, length = 0, context
        while length > 0:
            if waiting[length]:
                starts[waiting[length].pop()] = rows * context + used
                used, placed = used + length, placed + 1
                length = min(length, context - used)
            else:
                length -= 1
        rows += 1
    return starts, rows


def _round_up(rows: int) -> int:
    """Sixteen sizes for each doubling, so that kernel caches and the allocator settle."""
    unit = 1 << max(0, rows.bit_length() - 5)
    return -(-rows // unit) * unit


def bucket_captions(tokens: Tensor, padding: int, most: int) -> Batch:
    """For a tower that masks its padding: up to `most` buckets of captions, each cut to its longest.

    `bucket/<n>` are the tokens, and `order` puts the buckets' rows back as they came.
    """
    context = tokens.shape[1]
    filled = context - (tokens.numpy() != padding)[:, ::-1].argmax(axis=1)
    filled += 1  # the end token may look like padding
    lengths = np.minimum(-(-filled // _BUCKET_STEP) * _BUCKET_STEP, context)
    ends, counts = (list(each) for each in np.unique(lengths, return_counts=True))
    while len(ends) > most:
        cheapest = min(range(len(ends) - 1), key=lambda n: counts[n] * (ends[n + 1] - ends[n]))
        counts[cheapest + 1] += counts[cheapest]
        del ends[cheapest], counts[cheapest]
    by_length = torch.from_numpy(np.argsort(lengths, kind="stable"))
    parts = zip(by_length.split(list(map(int, counts))), ends, strict=True)
    return {f"bucket/{n}": tokens[rows, :end] for n, (rows, end) in enumerate(parts)} | {"order": by_length.argsort()}
