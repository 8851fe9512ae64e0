"""Fast paths through the towers of transformers' CLIP and SigLIP."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmill.contracts import Batch
from clipmill.towers.activations import quick_gelu
from clipmill.towers.adapters import ImageTower, TextTower
from clipmill.towers.attention import Projection, attend_from_one, split_heads, split_projections
from clipmill.towers.fast_tower import FastBlock, FastImageTower, FastTower, Tokens, embed_patches, own_caption_mask
from clipmill.towers.normalize import in_compute_dtype
from clipmill.towers.text_batches import distinct_captions, pack_captions
from clipmill.towers.tower import LibraryModule, NotExactError


class TransformersBlock(FastBlock):
    def __init__(self, block: LibraryModule) -> None:
        super().__init__(block, block.self_attn.num_heads, block.self_attn.dropout)
        self._is_quick_gelu = type(block.mlp.activation_fn).__name__ == "QuickGELUActivation"

    def first_norm(self) -> nn.Module:
        return self.block.layer_norm1

    def project(self, inputs: Tensor, rotations: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        inputs = in_compute_dtype(inputs)  # once, or each layer would make and keep a copy of its own
        queries, keys, values = (split_heads(layer(inputs), self.heads) for layer in self._layers())
        return queries, keys, values

    def plain_projections(self) -> list[Projection] | None:
        return [Projection(layer.weight, layer.bias) for layer in self._layers()]

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        block, mlp = self.block, self.block.mlp
        x = x + block.self_attn.out_proj(mixed)
        normed = block.layer_norm2(x)
        return x + (mlp.fc2(quick_gelu(mlp.fc1(normed))) if self._is_quick_gelu else mlp(normed))

    def _layers(self) -> tuple[nn.Linear, nn.Linear, nn.Linear]:
        attention = self.block.self_attn
        return attention.q_proj, attention.k_proj, attention.v_proj


class _TextTower(FastTower):
    def __init__(self, tower: TextTower) -> None:
        model: LibraryModule = tower.module
        super().__init__(tower, map(TransformersBlock, model.encoder.layers))
        self.model: LibraryModule = model


class _VisionTower(FastImageTower):
    def __init__(self, tower: ImageTower) -> None:
        model: LibraryModule = tower.module
        super().__init__(tower, map(TransformersBlock, model.encoder.layers))
        self.model: LibraryModule = model

    def patches(self, batch: Batch) -> Tensor:
        return embed_patches(self.normalize(batch["images"]), self.model.embeddings.patch_embedding).flatten(1, 2)


class FastClipVision(_VisionTower):
    keep = 0

    def embed(self, batch: Batch) -> Tokens:
        embeddings, x = self.model.embeddings, self.patches(batch)
        x = torch.cat([embeddings.class_embedding.expand(len(x), 1, -1), x], dim=1)
        return Tokens(self.model.pre_layrnorm(x + embeddings.position_embedding.weight))

    def pool(self, batch: Batch) -> Tensor:
        return self.model.post_layernorm(self.last_states(batch))


class FastSiglipVision(_VisionTower):
    def __init__(self, tower: ImageTower) -> None:
        super().__init__(tower)
        if not self.model.use_head:
            raise NotExactError("it has no pooling head")

    def embed(self, batch: Batch) -> Tokens:
        return Tokens(self.patches(batch) + self.model.embeddings.position_embedding.weight)

    def pool(self, batch: Batch) -> Tensor:
        return probe_pool(self.model.head, self.model.post_layernorm(self.last_states(batch)))


def probe_pool(head: LibraryModule, tokens: Tensor, valid: Tensor | None = None) -> Tensor:
    """SigLIP's attention pooling."""
    attention = head.attention
    query, key, value = split_projections(attention.in_proj_weight, attention.in_proj_bias, 3)
    mixed = attend_from_one(F.linear(head.probe, *query), tokens, key, value, attention.num_heads, valid)
    x = attention.out_proj(mixed)
    return (x + head.mlp(head.layernorm(x)))[:, 0]


class PackedClipText(_TextTower):
    """Works on packed captions. The tower is causal, so nothing after the end token can reach its output."""

    rows_vary = True

    def __init__(self, tower: TextTower) -> None:
        super().__init__(tower)
        end_token = self.model.eos_token_id
        # For the 2 of older configurations, transformers pools at the highest token.
        self.collate = partial(pack_captions, end_token=None if end_token == 2 else end_token)

    def pool(self, batch: Batch) -> Tensor:
        def embed() -> Tokens:
            x = self.model.embeddings(input_ids=batch["tokens"], position_ids=batch["positions"])
            return Tokens(x, own_caption_mask(batch["positions"], x))

        return self.model.final_layer_norm(self.through_blocks(embed, batch["pooled"]))


class FastSiglipText(_TextTower):
    """It attends to its padding, and pools the last position."""

    rows_vary = True

    def __init__(self, tower: TextTower) -> None:
        super().__init__(tower)
        self.collate = distinct_captions

    def pool(self, batch: Batch) -> Tensor:
        last = self.through_blocks(lambda: Tokens(self.model.embeddings(input_ids=batch["tokens"])), keep=-1)
        return self.model.head(self.model.final_layer_norm(last)).index_select(0, batch["order"])
