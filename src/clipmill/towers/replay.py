"""Keeping the output of frozen layers from a micro-batch's first pass, so that its replay need not run them again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

Tensors = TypeVar("Tensors", bound=tuple[Tensor | None, ...])


class _Entry(NamedTuple):
    tensors: tuple[Tensor | None, ...]
    random_state: Tensor  # afterwards, so that later layers draw the same dropout masks in both passes


@dataclass
class ReplayCache:
    """Of one micro-batch, in the order of the calls to `once`."""

    device: torch.device
    holds_activations: bool  # if not, it holds only pooled features, which are small
    entries: list[_Entry | None] = field(default_factory=list)
    is_replaying: bool = False

    @property
    def generator(self) -> torch.Generator:
        return (
            torch.cuda.default_generators[self.device.index] if self.device.type == "cuda" else torch.default_generator
        )


_CACHE: ContextVar[ReplayCache | None] = ContextVar("replay_cache", default=None)


@contextmanager
def replay_cache(cache: ReplayCache | None) -> Iterator[None]:
    token = _CACHE.set(cache)
    try:
        yield
    finally:
        _CACHE.reset(token)


def once(compute: Callable[[], Tensors], *, is_small: bool = False) -> Tensors:
    """`compute()`, which a replay takes from the first pass if no gradient flows through it."""
    cache = _CACHE.get()
    if cache is None or not (is_small or cache.holds_activations):
        return compute()
    if cache.is_replaying and (entry := cache.entries.pop(0)):
        cache.generator.set_state(entry.random_state)
        return cast(Tensors, entry.tensors)
    with replay_cache(None), torch.enable_grad():  # only autograd knows for sure that nothing in it trains
        tensors = compute()
    if not cache.is_replaying:
        is_frozen = not any(tensor is not None and tensor.requires_grad for tensor in tensors)
        cache.entries.append(_Entry(tensors, cache.generator.get_state()) if is_frozen else None)
    return tensors
