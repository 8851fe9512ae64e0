"""What the fast paths of all libraries share: a transformer that skips the work which cannot reach its output.

A fast path calls the stock modules and owns no parameters, so checkpoints stay the library's.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clipmill.contracts import Batch
from clipmill.options.execution import ExecutionOptions
from clipmill.torch_private import mark_rows_dynamic
from clipmill.towers.adapters import ImageTower, StockTower
from clipmill.towers.attention import Projection, attend, attend_from_one, split_heads
from clipmill.towers.frozen_part import FrozenPart
from clipmill.towers.normalize import in_compute_dtype
from clipmill.towers.replay import once
from clipmill.towers.tower import LibraryModule, NotExactError, Tower, compile_block

# Which tokens the last block must give: one position of every row, slots of the flattened rows, or None for all.
Keep = int | Tensor | None


class Tokens(NamedTuple):
    states: Tensor  # batch x tokens x width
    mask: Tensor | None = None  # added to the attention scores
    rotations: Tensor | None = None  # of a rotary position embedding


class FastBlock(nn.Module, ABC):
    """One residual block, which can finish for the pooled tokens alone."""

    follows_frozen = False  # if so, its input needs no gradient

    def __init__(self, block: LibraryModule, heads: int, dropout: float) -> None:
        super().__init__()
        if dropout:
            raise NotExactError("it has attention dropout")
        self.block: LibraryModule = block
        self.heads = heads

    def forward(self, x: Tensor, mask: Tensor | None, rotations: Tensor | None, keep: Keep) -> Tensor:
        if isinstance(keep, int):
            inputs, one = self.first_norm()(x), slice(keep, keep + 1 or None)
            if mask is None and rotations is None and (projections := self.plain_projections()):
                query, key, value = projections
                mixed = attend_from_one(F.linear(inputs[:, one], *query), inputs, key, value, self.heads)
            else:
                queries, keys, values = self.project(inputs, rotations)
                mixed = attend(queries[:, :, one], keys, values, None if mask is None else mask[..., one, :])
            return self.after_attention(x[:, one], mixed)[:, 0]
        folded = self._project_with_folded_norm(x) if self.follows_frozen and rotations is None else None
        mixed = attend(*(folded or self.project(self.first_norm()(x), rotations)), mask)
        if keep is None:
            return self.after_attention(x, mixed)
        x, mixed = (each.flatten(0, 1).index_select(0, keep)[:, None] for each in (x, mixed))
        return self.after_attention(x, mixed)[:, 0]

    @abstractmethod
    def first_norm(self) -> nn.Module:
        """The one before the attention."""

    @abstractmethod
    def project(self, inputs: Tensor, rotations: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, with their heads split."""

    @abstractmethod
    def plain_projections(self) -> list[Projection] | None:
        """Of queries, keys and values. None if something, such as a norm, lies between those and the attention."""

    @abstractmethod
    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        """The rest of the block, which treats each token by itself."""

    def split_fused(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = projected.unflatten(-1, (3, self.heads, -1)).unbind(2)
        return queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)

    def _project_with_folded_norm(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """With the norm's gain and bias in the weights, their gradients need none for each token."""
        norm = self.first_norm()
        if not isinstance(norm, nn.LayerNorm) or norm.bias is None or not norm.bias.requires_grad:
            return None
        if (projections := self.plain_projections()) is None:
            return None
        standardized = in_compute_dtype(F.layer_norm(x, norm.normalized_shape, eps=norm.eps))
        queries, keys, values = (
            split_heads(F.linear(standardized, weight * norm.weight, F.linear(norm.bias, weight, bias)), self.heads)
            for weight, bias in projections
        )
        return queries, keys, values


class FastTower(nn.Module, Tower):
    """An embedding, a stack of fast blocks, and a head."""

    rows_vary = False  # from batch to batch. If so, one compiled graph serves any number of rows
    recomputed_share = 1.0  # of the blocks that train, if the stock tower has gradient checkpointing on

    def __init__(self, stock: StockTower, blocks: Iterable[FastBlock]) -> None:
        super().__init__()
        self.stack = nn.ModuleList(blocks)
        self.projection, self.collate = stock.projection, stock.collate
        self._recomputes = stock.recomputes
        self._is_compiled = False

    def blocks(self) -> list[nn.Module]:
        return list(self.stack)

    def compile_blocks(self, options: ExecutionOptions) -> None:
        """Equal blocks share one graph."""
        self._is_compiled = True
        for block in self.stack:
            compile_block(block, options)

    def through_blocks(self, embed: Callable[[], Tokens], keep: Keep) -> Tensor:
        """The last block's output: batch x width for the tokens to `keep`, or else batch x tokens x width."""
        frozen = min(self._count_frozen_blocks(), len(self.stack) - 1)
        tokens = once(lambda: self._through_first(frozen, embed(), keep)) if frozen else embed()
        return self._through_rest(frozen, tokens, keep)

    def _count_frozen_blocks(self) -> int:
        return len(list(itertools.takewhile(_is_frozen, self.stack)))

    def _through_first(self, count: int, tokens: Tokens, keep: Keep) -> Tokens:
        for block in list(self.stack)[:count]:
            tokens = tokens._replace(states=self._call(block, tokens, keep, recompute=False))
        return tokens

    def _through_rest(self, first: int, tokens: Tokens, keep: Keep) -> Tensor:
        rest = list(self.stack)[first:]
        recomputed = math.ceil(self.recomputed_share * len(rest)) if self._recomputes else 0
        for number, block in enumerate(rest):
            tokens = tokens._replace(states=self._call(block, tokens, keep, recompute=number < recomputed))
        return tokens.states

    def _call(self, block: nn.Module, tokens: Tokens, keep: Keep, *, recompute: bool) -> Tensor:
        keep = keep if block is self.stack[-1] else None
        if self.rows_vary and self._is_compiled:
            mark_rows_dynamic(tokens.states)
            if tokens.mask is not None and tokens.mask.ndim == 4:
                mark_rows_dynamic(tokens.mask)
        if recompute and torch.is_grad_enabled():
            return checkpoint(block, *tokens, keep, use_reentrant=False)
        return block(*tokens, keep)


class FastImageTower(FastTower):
    """One whose frozen prefix, the embedding and the blocks before the first that trains, can be cached."""

    keep: int | None = None  # the token that it pools, or None if it pools over all of them
    _prefix: FrozenPart | None = None

    def __init__(self, stock: ImageTower, blocks: Iterable[FastBlock]) -> None:
        super().__init__(stock, blocks)
        self.normalize, self.image_size = stock.normalize, stock.image_size

    @abstractmethod
    def embed(self, batch: Batch) -> Tokens: ...

    def rotations(self) -> Tensor | None:
        """Those that `embed` gives for any picture."""
        return None

    def frozen_prefix(self, module: nn.Module) -> FrozenPart | None:
        """`module` is the stock tower's. Call this once, when it is settled what trains."""
        if count := self._count_frozen_blocks():
            self._prefix = FrozenPart("image", f"first {count} block(s)", module, self.collate, self._prefix_states)
        for number, block in enumerate(self.stack):
            assert isinstance(block, FastBlock)
            block.follows_frozen = 0 < count == number
        return self._prefix

    def last_states(self, batch: Batch) -> Tensor:
        """As `through_blocks` gives them."""
        prefix = self._prefix
        if not (prefix and prefix.is_cached_in(batch)):
            return self.through_blocks(partial(self.embed, batch), self.keep)
        tokens = once(lambda: Tokens(prefix(batch), rotations=self.rotations()))
        return self._through_rest(self._count_frozen_blocks(), tokens, self.keep)

    def _prefix_states(self, batch: Batch) -> Tensor:
        return self._through_first(self._count_frozen_blocks(), self.embed(batch), self.keep).states


def embed_patches(images: Tensor, convolution: nn.Conv2d) -> Tensor:
    """Batch x patches down x patches across x width, by one matrix product, since the stride equals the kernel."""
    height, width = convolution.kernel_size
    down, across = images.shape[2] // height, images.shape[3] // width
    grid = images[:, :, : down * height, : across * width].reshape(len(images), -1, down, height, across, width)
    patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3)
    return F.linear(patches, convolution.weight.flatten(1), convolution.bias)


def own_caption_mask(positions: Tensor, like: Tensor) -> Tensor:
    """For packed captions: an additive mask under which each token sees its own caption, up to itself."""
    rows, length = positions.shape
    slots = torch.arange(length, device=like.device)
    distance = slots[:, None] - slots
    hidden = (distance < 0) | (distance > positions[:, None, :, None])
    # CUDA's kernel copies a mask whose rows are not aligned, once for every block.
    aligned = in_compute_dtype(like.new_zeros(rows, 1, length, -(-length // 16) * 16))
    return aligned[..., :length].masked_fill_(hidden, -torch.inf)


def _is_frozen(block: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in block.parameters())
