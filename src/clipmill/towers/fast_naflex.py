"""Fast paths through NaFlex towers, timm's and transformers': no padding, no attention masks, and no device reads."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from timm.models.naflexvit import global_pool_naflex
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clipmill.contracts import Batch
from clipmill.options.execution import ExecutionOptions
from clipmill.towers.adapters import NaFlexTower, StockTower
from clipmill.towers.attention import attend
from clipmill.towers.fast_timm import TimmBlock, is_plain_pool, latent_pool
from clipmill.towers.fast_tower import FastBlock, FastTower
from clipmill.towers.fast_transformers import TransformersBlock, probe_pool
from clipmill.towers.patches import PackPatches, runs_in
from clipmill.towers.replay import once
from clipmill.towers.tower import LibraryModule, NotExactError, compile_block


@dataclass(frozen=True)
class Runs:
    """The layout of packed tokens. It is an object of its own so that torch.compile does not look inside."""

    shapes: list[tuple[int, int]]  # of each run: its images, and the tokens of each

    def split(self, tokens: Tensor) -> list[Tensor]:
        parts = tokens.split([math.prod(shape) for shape in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]


@torch.compiler.disable
def attend_within_images(queries: Tensor, keys: Tensor, values: Tensor, runs: Runs) -> Tensor:
    """From 1 x heads x tokens x the width of a head, to 1 x tokens x width."""
    parts = zip(*(runs.split(each.squeeze(0).transpose(0, 1)) for each in (queries, keys, values)), strict=True)
    mixed = [attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None).flatten(0, 1) for q, k, v in parts]
    return (torch.cat(mixed) if len(mixed) > 1 else mixed[0])[None]


class PackedBlock(nn.Module):
    def __init__(self, block: FastBlock) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor, runs: Runs, keep: Tensor | None) -> Tensor:
        """`keep` has the slots of the only tokens that are needed afterwards."""
        queries, keys, values = self.block.project(self.block.first_norm()(x), None)
        mixed = attend_within_images(queries, keys, values, runs)
        if keep is not None:
            x, mixed = x.index_select(1, keep), mixed.index_select(1, keep)
        return self.block.after_attention(x, mixed)


class PackedImageTower(FastTower):
    def __init__(self, tower: NaFlexTower, blocks: Iterable[FastBlock], pack: PackPatches) -> None:
        super().__init__(tower, ())
        self.stack = nn.ModuleList(map(PackedBlock, blocks))
        self.normalize, self.collate = tower.normalize, pack
        self._prefix = pack.prefix

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor:
        """Tokens x width."""

    def compile_blocks(self, options: ExecutionOptions) -> None:
        for block in self.stack:
            compile_block(block, options, dynamic=True)

    def last_states(self, batch: Batch, keep: Tensor | None = None) -> Tensor:
        runs = Runs([(count, self._prefix + length) for count, length in runs_in(batch)])
        blocks, frozen = list(self.stack), min(self._count_frozen_blocks(), len(self.stack) - 1)

        def through_frozen() -> tuple[Tensor]:
            x = self.embed(batch)[None]
            for block in blocks[:frozen]:
                x = block(x, runs, None)
            return (x,)

        [x] = once(through_frozen) if frozen else through_frozen()
        recomputed = math.ceil(self.recomputed_share * (len(blocks) - frozen)) if self._recomputes else 0
        for number, block in enumerate(blocks[frozen:]):
            inputs = x, runs, keep if block is blocks[-1] else None
            recompute = number < recomputed and torch.is_grad_enabled()
            x = checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)
        return x.squeeze(0)


class FastNaFlexVit(PackedImageTower):
    def __init__(self, tower: StockTower) -> None:
        trunk: LibraryModule = tower.module
        embeds = trunk.embeds
        if not isinstance(tower, NaFlexTower) or tower.head is None:
            raise NotExactError("a NaFlexVit has a fast path only with --use-naflex")
        if trunk.rope is not None or embeds.pos_embed_type != "learned" or embeds.pos_embed_use_grid_sample:
            raise NotExactError("its positions are not one resized table")
        if trunk.patch_drop is not None or any(isinstance(each, DropPath) for each in trunk.modules()):
            raise NotExactError("it has patch dropout or stochastic depth")
        if trunk.attn_pool is not None and not is_plain_pool(trunk.attn_pool):
            raise NotExactError("its attention pooling is of another kind")
        pack = PackPatches(
            (embeds.pos_embed.shape[1], embeds.pos_embed.shape[2]),
            embeds.pos_embed_interp_mode,
            embeds.pos_embed_antialias,
            embeds.pos_embed_align_corners,
            embeds.pos_embed_ar_preserving,
            trunk.num_prefix_tokens,
        )
        super().__init__(tower, map(TimmBlock, trunk.blocks), pack)
        self.trunk: LibraryModule = trunk
        self.head = tower.head

    def embed(self, batch: Batch) -> Tensor:
        embeds, patches = self.trunk.embeds, self.normalize.patches(batch["patches"])
        if (size := tuple(patches.shape[1:3])) == embeds.patch_size:
            x = embeds.proj(patches.flatten(1) if embeds.norm_input is None else embeds.norm_input(patches.flatten(1)))
        else:
            weight = embeds.patch_interpolator.resample_linear_weight(embeds.proj.weight, size)
            x = F.linear(patches.flatten(1), weight, embeds.proj.bias)
        x = embeds.norm(x)
        x = x + _positions(batch, embeds.pos_embed).to(x.dtype)
        if prefix := [token for token in (embeds.cls_token, embeds.reg_token) if token is not None]:
            first, runs = torch.cat(prefix, dim=1), Runs(runs_in(batch)).split(x)
            x = torch.cat([torch.cat([first.expand(len(run), -1, -1), run], dim=1).flatten(0, 1) for run in runs])
        return self.trunk.norm_pre(embeds.pos_drop(x))

    def pool(self, batch: Batch) -> Tensor:
        trunk = self.trunk
        if trunk.attn_pool is None and trunk.global_pool == "token":
            pooled = trunk.norm(self.last_states(batch, keep=batch["patch_slots"][:, 0]))
        else:
            skipped = 0 if trunk.pool_include_prefix else trunk.num_prefix_tokens
            slots, valid = batch["patch_slots"][:, skipped:], batch["patch_valid"][:, skipped:]
            tokens = _by_image(trunk.norm(self.last_states(batch)), slots)
            if trunk.attn_pool is None:
                pooled = global_pool_naflex(tokens, valid, trunk.global_pool, num_prefix_tokens=0)
            else:
                pooled = latent_pool(trunk.attn_pool, tokens, valid)
        return self.head(trunk.head(trunk.head_drop(trunk.fc_norm(pooled))))


class FastSiglip2Vision(PackedImageTower):
    def __init__(self, tower: NaFlexTower) -> None:
        model: LibraryModule = tower.module
        if not model.use_head:
            raise NotExactError("it has no pooling head")
        side = model.embeddings.position_embedding_size
        super().__init__(tower, map(TransformersBlock, model.encoder.layers), PackPatches((side, side)))
        self.model: LibraryModule = model

    def embed(self, batch: Batch) -> Tensor:
        embeddings = self.model.embeddings
        x = embeddings.patch_embedding(self.normalize.patches(batch["patches"]).flatten(1))
        return x + _positions(batch, embeddings.position_embedding.weight)

    def pool(self, batch: Batch) -> Tensor:
        tokens = _by_image(self.model.post_layernorm(self.last_states(batch)), batch["patch_slots"])
        return probe_pool(self.model.head, tokens, batch["patch_valid"])


def _positions(batch: Batch, table: Tensor) -> Tensor:
    """Each patch's row of the table, as resized to its image's grid. One product serves all grids."""
    weights = (batch["patch_rows"][:, :, None] * batch["patch_columns"][:, None]).flatten(1)
    # The libraries resize in float32, and in transformers that decides the precision of the residual stream.
    with torch.autocast("cuda" if table.is_cuda else "cpu", enabled=False):
        return weights.to(table.dtype) @ table.flatten(0, -2)


def _by_image(tokens: Tensor, slots: Tensor) -> Tensor:
    """Images x tokens x width, in the order of the samples. Only the pooling sees this padding."""
    return tokens.index_select(0, slots.flatten()).unflatten(0, slots.shape)
