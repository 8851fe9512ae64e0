"""Watching which tensors a forward pass keeps for its backward pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clipmill.options.base import RawOptions
from clipmill.torch_private import Context
from clipmill.towers.replay import ReplayCache, replay_cache

TRIAL_ROWS = 2  # as many as a tower has example images
_PRODUCTS = (F.linear, F.conv2d, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.einsum)


class TrialPass(TorchFunctionMode):
    """Watches a forward pass. The meta device has neither autocast nor fused attention, so this stands in for both."""

    def __init__(self, model: nn.Module, *, is_low: bool, is_cuda: bool) -> None:
        super().__init__()
        self._is_low, self._is_cuda = is_low, is_cuda
        # By their ids. Holding the storages keeps those from being reused.
        self._weights = _storages([*model.parameters(), *model.buffers()])
        self._saved: dict[int, torch.UntypedStorage] = {}
        self.kept = self.largest = self.frozen_prefix = self.cast_weights = self.width = 0

    def watch(self, forward: Callable[[], Tensor]) -> Self:
        cache = ReplayCache(torch.device("cpu"), holds_activations=True)
        noting = torch.autograd.graph.saved_tensors_hooks(self._note_saved, lambda nothing: nothing)
        with torch.enable_grad(), replay_cache(cache), noting, self:
            output = forward()
        self.width = output.shape[-1]
        self.kept = sum(self._saved[key].nbytes() for key in self._saved.keys() - self._weights.keys()) // TRIAL_ROWS
        if output.requires_grad:
            cached = [tensor for entry in cache.entries if entry for tensor in entry.tensors if tensor is not None]
            self.frozen_prefix = sum(tensor.nbytes for tensor in cached) // TRIAL_ROWS
        return self

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: RawOptions | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            queries, keys, values = (self._cast(each) for each in args[:3] if isinstance(each, Tensor))
            return self._attention(queries, keys, values)
        if func in _PRODUCTS:
            args = [self._cast(each) if isinstance(each, Tensor) else each for each in args]
        elif func is F.layer_norm and self._is_cuda and isinstance(args[0], Tensor):
            args = [args[0].float(), *args[1:]]
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            operands = [each for each in args if isinstance(each, Tensor)]
            if operands and _storages(operands).keys() <= self._weights.keys():
                self._weights |= _storages([result])  # its size does not depend on the batch
            elif not _storages([result]).keys() <= self._weights.keys():
                self.largest = max(self.largest, result.nbytes // TRIAL_ROWS)
        return result

    def _note_saved(self, tensor: Tensor) -> None:
        self._saved |= _storages([tensor])

    def _cast(self, tensor: Tensor) -> Tensor:
        if not self._is_low or tensor.dtype != torch.float32:
            return tensor
        cast = tensor.bfloat16()
        if _storages([tensor]).keys() <= self._weights.keys():
            self._weights |= _storages([cast])
            self.cast_weights += cast.nbytes
        return cast

    def _attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """A fused kernel keeps its inputs and its output. The two products that a CPU uses keep the scores too."""
        if self._is_low and not self._is_cuda:
            scores = (queries @ keys.transpose(-1, -2)).softmax(-1)
            self.largest = max(self.largest, scores.nbytes // TRIAL_ROWS)
            return scores @ values
        return _KeepsInputs.apply(queries, keys, values)


class _KeepsInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        batch, heads, length, _ = queries.shape
        output = values.new_zeros(batch, length, heads, values.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(queries, keys, values, output)
        return output


def _storages(tensors: Iterable[Tensor]) -> dict[int, torch.UntypedStorage]:
    return {id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in tensors}
