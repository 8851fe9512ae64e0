"""Fast paths through open_clip's own vision and text transformers."""

from functools import partial

import open_clip.transformer as stock
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmill.contracts import Batch
from clipmill.towers.activations import quick_gelu
from clipmill.towers.adapters import ImageTower, OpenClipTextTower
from clipmill.towers.attention import Projection, split_projections
from clipmill.towers.fast_tower import (
    FastBlock,
    FastImageTower,
    FastTower,
    Keep,
    Tokens,
    embed_patches,
    own_caption_mask,
)
from clipmill.towers.lora import linear
from clipmill.towers.text_batches import distinct_captions, pack_captions
from clipmill.towers.tower import LibraryModule, NotExactError, Tower


class OpenClipBlock(FastBlock):
    """The usual block, or the custom one with its further norms and scales."""

    def __init__(self, block: LibraryModule) -> None:
        if type(block) not in (stock.ResidualAttentionBlock, stock.CustomResidualAttentionBlock):
            raise NotExactError(f"its blocks are of the class {type(block).__name__}")
        super().__init__(block, block.attn.num_heads, block.attn.attn_drop.p)

    def first_norm(self) -> nn.Module:
        return self.block.ln_1

    def project(self, inputs: Tensor, rotations: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        attention = self.block.attn
        queries, keys, values = self.split_fused(linear(inputs, attention, "in_proj_weight", attention.in_proj_bias))
        if attention.logit_scale is None:
            return attention.ln_q(queries), attention.ln_k(keys), values
        scale = attention.logit_scale.clamp(max=attention.logit_scale_max).exp() * queries.shape[-1] ** 0.5
        return F.normalize(queries, dim=-1) * scale, F.normalize(keys, dim=-1), values

    def plain_projections(self) -> list[Projection] | None:
        attention = self.block.attn
        if attention.logit_scale is not None or not isinstance(attention.ln_k, nn.Identity):
            return None
        return split_projections(attention.in_proj_weight, attention.in_proj_bias, 3)

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        block, attention = self.block, self.block.attn
        if attention.head_scale is not None:
            mixed = (mixed.unflatten(-1, (self.heads, -1)) * attention.head_scale[:, 0].to(mixed.dtype)).flatten(-2)
        mixed = attention.out_drop(attention.out_proj(attention.ln_inner(mixed)))
        if isinstance(block, stock.CustomResidualAttentionBlock):
            mixed = block.ln_attn(mixed)
        x = x + block.ls_1(mixed)
        normed, mlp = block.ln_2(x), block.mlp
        if isinstance(getattr(mlp, "gelu", None), stock.QuickGELU) and len(mlp) == 3:
            return x + block.ls_2(mlp.c_proj(quick_gelu(mlp.c_fc(normed))))
        return x + block.ls_2(mlp(normed))


class FastVisionTransformer(FastImageTower):
    def __init__(self, tower: ImageTower) -> None:
        visual: LibraryModule = tower.module
        super().__init__(tower, map(OpenClipBlock, visual.transformer.resblocks))
        self.visual: LibraryModule = visual
        self.keep = 0 if visual.pool_type == "tok" and visual.attn_pool is None else None

    def pool(self, batch: Batch) -> Tensor:
        visual, states = self.visual, self.last_states(batch)
        return _projected(visual._pool(states)[0] if self.keep is None else visual.ln_post(states), visual.proj)

    def pool_with_tokens(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Also the tokens that a decoder reads."""
        pooled, tokens = self.visual._pool(self.through_blocks(partial(self.embed, batch), keep=None))
        return _projected(pooled, self.visual.proj), tokens

    def embed(self, batch: Batch) -> Tokens:
        visual = self.visual
        x = embed_patches(self.normalize(batch["images"]), visual.conv1).flatten(1, 2)
        x = torch.cat([visual.class_embedding.to(x.dtype).expand(len(x), 1, -1), x], dim=1)
        return Tokens(visual.ln_pre(visual.patch_dropout(x + visual.positional_embedding.to(x.dtype))))


class PackedTextTransformer(FastTower):
    """Works on packed captions. The tower is causal, so nothing after the pooled token can reach it."""

    rows_vary = True

    def __init__(self, tower: OpenClipTextTower) -> None:
        super().__init__(tower, map(OpenClipBlock, tower.text.transformer.resblocks))
        self.text: LibraryModule = tower.text
        self.collate = partial(pack_captions, end_token=tower.end_token)

    def pool(self, batch: Batch) -> Tensor:
        text, positions = self.text, batch["positions"]

        def embed() -> Tokens:
            x = text.token_embedding(batch["tokens"]) + F.embedding(positions, text.positional_embedding)
            return Tokens(x, own_caption_mask(positions, x))

        return _projected(text.ln_final(self.through_blocks(embed, batch["pooled"])), text.text_projection)


class PaddedTextTransformer(FastTower):
    """For a tower whose padding reaches its output, such as SigLIP's bidirectional one."""

    rows_vary = True

    def __init__(self, tower: OpenClipTextTower) -> None:
        if tower.pooling not in ("first", "last", "argmax", "eos"):
            raise NotExactError("it does not pool a single token")
        super().__init__(tower, map(OpenClipBlock, tower.text.transformer.resblocks))
        self.text: LibraryModule = tower.text
        self.collate = distinct_captions
        self._pooling, self._end_token = tower.pooling, tower.end_token

    def pool(self, batch: Batch) -> Tensor:
        tokens = batch["tokens"]
        keep: Keep = {"first": 0, "last": -1}.get(self._pooling)
        if keep is None:
            ends = (tokens if self._end_token is None else (tokens == self._end_token).int()).argmax(1)
            keep = ends + torch.arange(len(tokens), device=tokens.device) * tokens.shape[1]
        pooled = self.text.ln_final(self.through_blocks(partial(self._embed, tokens), keep))
        return _projected(pooled, self.text.text_projection).index_select(0, batch["order"])

    def _embed(self, tokens: Tensor) -> Tokens:
        text = self.text
        if not isinstance(text, stock.TextTransformer):
            return Tokens(text.token_embedding(tokens) + text.positional_embedding, text.attn_mask)
        x, mask = text._embeds(tokens)
        return Tokens(x, mask.unflatten(0, (len(x), -1)) if mask is not None and mask.ndim == 3 else mask)


def fast_text_transformer(tower: OpenClipTextTower) -> Tower:
    if getattr(tower.text, "output_tokens", False):
        raise NotExactError("a decoder reads all its tokens")
    is_causal = tower.text.attn_mask is not None and not getattr(tower.text, "use_pad_mask", False)
    if is_causal and tower.pooling in ("argmax", "eos"):
        return PackedTextTransformer(tower)
    return PaddedTextTransformer(tower)


def _projected(pooled: Tensor, projection: nn.Linear | Tensor | None) -> Tensor:
    if projection is None:
        return pooled
    return projection(pooled) if isinstance(projection, nn.Linear) else pooled @ projection
