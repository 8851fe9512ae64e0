"""Fast paths through open_clip's transformers that skip the work which cannot reach the output.

They call the stock modules and own no parameters, so checkpoints stay open_clip's.
"""

from functools import partial

import open_clip.transformer as stock
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clipmill.contracts import Batch
from clipmill.options.common import ExecutionOptions
from clipmill.torch_private import mark_rows_dynamic
from clipmill.towers.adapters import ImageTower, OpenClipTextTower
from clipmill.towers.text_batches import pack_captions
from clipmill.towers.tower import NotExactError, Tower, compile_module


class FastBlock(nn.Module):
    """A residual block with one product for queries, keys and values, which can finish for some tokens only."""

    def __init__(self, block: stock.ResidualAttentionBlock) -> None:
        super().__init__()
        if type(block) is not stock.ResidualAttentionBlock:
            raise NotExactError("it has custom blocks")
        self.block = block

    def forward(self, x: Tensor, mask: Tensor | None, keep: Tensor | None) -> Tensor:
        block, attention = self.block, self.block.attn
        projected = F.linear(block.ln_1(x), attention.in_proj_weight, attention.in_proj_bias)
        parts = projected.unflatten(-1, (3, attention.num_heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        mixed = _attend(queries, keys, values, mask).transpose(1, 2).flatten(2)
        if keep is not None:
            x, mixed = x.flatten(0, 1).index_select(0, keep), mixed.flatten(0, 1).index_select(0, keep)
        x = x + block.ls_1(attention.out_proj(mixed))
        return x + block.ls_2(block.mlp(block.ln_2(x)))


class FastStack(nn.Module):
    def __init__(self, transformer: stock.Transformer) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(map(FastBlock, transformer.resblocks))
        self.recompute = transformer.grad_checkpointing
        self.rows_vary = False  # set when compiled, so that one graph serves any number of rows

    def forward(self, x: Tensor, mask: Tensor | None, keep: Tensor | None) -> Tensor:
        """With `keep`, the last block gives only those slots of the flattened rows."""
        for number, block in enumerate(self.blocks, start=1):
            inputs = x, mask, keep if number == len(self.blocks) else None
            if self.rows_vary:
                mark_rows_dynamic(x)
                mark_rows_dynamic(mask)
            recompute = self.recompute and torch.is_grad_enabled()
            x = checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)
        return x


class FastTower(nn.Module, Tower):
    def __init__(self, transformer: stock.Transformer) -> None:
        super().__init__()
        self.stack = FastStack(transformer)
        self.projection = nn.Identity()

    def blocks(self) -> list[nn.Module]:
        return list(self.stack.blocks)

    def compile_blocks(self, options: ExecutionOptions) -> None:
        """Equal blocks share one graph."""
        for block in self.blocks():
            compile_module(block, options)


class FastVisionTransformer(FastTower):
    """Embeds patches by one matrix product, and finishes the last block for the class token alone."""

    def __init__(self, tower: ImageTower) -> None:
        visual: stock.VisionTransformer = tower.module
        if visual.attn_pool is not None:
            raise NotExactError("it pools by attention")
        super().__init__(visual.transformer)
        self.visual, self.normalize, self.collate = visual, tower.normalize, tower.collate

    def pool(self, batch: Batch) -> Tensor:
        visual, images = self.visual, self.normalize(batch["images"])
        (down, across), (height, width) = visual.grid_size, visual.patch_size
        grid = images[:, :, : down * height, : across * width].reshape(-1, 3, down, height, across, width)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(len(images), down * across, -1)
        x = F.linear(patches, visual.conv1.weight.flatten(1))
        x = torch.cat([visual.class_embedding.to(x.dtype).expand(len(x), 1, -1), x], dim=1)
        x = visual.ln_pre(visual.patch_dropout(x + visual.positional_embedding.to(x.dtype)))
        if visual.pool_type == "tok":
            class_slots = torch.arange(len(x), device=x.device) * x.shape[1]
            return visual.ln_post(self.stack(x, None, class_slots)) @ visual.proj
        return visual._pool(self.stack(x, None, None))[0] @ visual.proj


class PackedTextTransformer(FastTower):
    """Works on packed captions. The tower is causal, so nothing after the pooled token can reach it."""

    def __init__(self, tower: OpenClipTextTower) -> None:
        text = tower.text
        if not isinstance(text, stock.TextTransformer):
            pooling, end_token = text.text_pool_type, text.text_eos_id
        elif text.cls_emb is None:
            pooling, end_token = text.pool_type, text.eos_id
        else:
            raise NotExactError("it appends a class token")
        if text.attn_mask is None or pooling not in ("argmax", "eos"):
            raise NotExactError("padding reaches its output")
        super().__init__(text.transformer)
        self.text = text
        self.collate = partial(pack_captions, end_token=end_token if pooling == "eos" else None)

    def compile_blocks(self, options: ExecutionOptions) -> None:
        super().compile_blocks(options)
        self.stack.rows_vary = True

    def pool(self, batch: Batch) -> Tensor:
        text, positions = self.text, batch["positions"]
        x = text.token_embedding(batch["tokens"]) + F.embedding(positions, text.positional_embedding)
        pooled = text.ln_final(self.stack(x, _own_caption_mask(positions, x), batch["pooled"]))
        projection = text.text_projection
        if projection is None:
            return pooled
        return projection(pooled) if isinstance(projection, nn.Linear) else pooled @ projection


def _own_caption_mask(positions: Tensor, like: Tensor) -> Tensor:
    """An additive mask under which each token sees its own caption, up to itself."""
    rows, length = positions.shape
    kind = like.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    slots = torch.arange(length, device=like.device)
    distance = slots[:, None] - slots
    hidden = (distance < 0) | (distance > positions[:, None, :, None])
    # CUDA's kernel copies a mask whose rows are not aligned, once for every block.
    aligned = like.new_zeros(
        rows, 1, length, -(-length // 16) * 16, dtype=torch.get_autocast_dtype(kind) if autocast else None
    )
    return aligned[..., :length].masked_fill_(hidden, -torch.inf)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if queries.device.type != "cpu" or queries.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
    # At these lengths two plain products beat the CPU's fused kernel, whose bfloat16 backward is slow.
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(-1, -2)
    return (scores if mask is None else scores + mask).softmax(dim=-1) @ values
