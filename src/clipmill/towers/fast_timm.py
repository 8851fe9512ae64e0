"""A fast path through timm's vision transformers: SigLIP's, EVA, Perception Encoder, MobileCLIP-B and ViTamin."""

import torch
from timm.layers import Attention, AttentionPoolLatent, AttentionRope, PatchEmbed, apply_rot_embed_cat
from timm.models.eva import Eva, EvaAttention, EvaBlock, EvaBlockPostNorm
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from clipmill.contracts import Batch
from clipmill.towers.adapters import TimmTower
from clipmill.towers.attention import Projection, attend_from_one, split_heads, split_projections
from clipmill.towers.fast_tower import FastBlock, FastImageTower, Tokens, embed_patches
from clipmill.towers.lora import linear
from clipmill.towers.tower import LibraryModule, NotExactError

_NO_NORM = nn.Identity()


class TimmBlock(FastBlock):
    def __init__(self, block: LibraryModule) -> None:
        if type(block) not in (Block, EvaBlock, EvaBlockPostNorm):
            raise NotExactError(f"its blocks are of the class {type(block).__name__}")
        attention = block.attn
        is_known = type(attention) in (Attention, AttentionRope, EvaAttention)
        if not is_known or getattr(attention, "gate", None) or getattr(attention, "num_kv_groups", 1) > 1:
            raise NotExactError("its attention is gated, grouped or of another class")
        super().__init__(block, attention.num_heads, attention.attn_drop.p)

    def first_norm(self) -> nn.Module:
        return _NO_NORM if isinstance(self.block, EvaBlockPostNorm) else self.block.norm1

    def project(self, inputs: Tensor, rotations: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        attention = self.block.attn
        if attention.qkv is None:
            queries, keys, values = (split_heads(layer(inputs), self.heads) for layer in self._separate_layers())
        else:
            queries, keys, values = self.split_fused(linear(inputs, attention.qkv, "weight", self._fused_bias()))
        queries, keys = attention.q_norm(queries), attention.k_norm(keys)
        if rotations is None:
            return queries, keys, values
        return self._rotated(queries, rotations).type_as(values), self._rotated(keys, rotations).type_as(values), values

    def plain_projections(self) -> list[Projection] | None:
        attention = self.block.attn
        if not isinstance(attention.k_norm, nn.Identity):
            return None
        if attention.qkv is None:
            return [Projection(layer.weight, layer.bias) for layer in self._separate_layers()]
        return split_projections(attention.qkv.weight, self._fused_bias(), 3)

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        block, attention = self.block, self.block.attn
        mixed = attention.proj_drop(attention.proj(attention.norm(mixed)))
        if isinstance(block, EvaBlockPostNorm):
            x = x + block.drop_path1(block.norm1(mixed))
            return x + block.drop_path2(block.norm2(block.mlp(x)))
        if isinstance(block, EvaBlock):
            x = x + block.drop_path1(_scaled(mixed, block.gamma_1))
            return x + block.drop_path2(_scaled(block.mlp(block.norm2(x)), block.gamma_2))
        x = x + block.drop_path1(block.ls1(mixed))
        return x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))

    def _separate_layers(self) -> tuple[nn.Linear, nn.Linear, nn.Linear]:
        return self.block.attn.q_proj, self.block.attn.k_proj, self.block.attn.v_proj

    def _fused_bias(self) -> Tensor | None:
        attention = self.block.attn
        if getattr(attention, "q_bias", None) is None:
            return attention.qkv.bias
        return torch.cat([attention.q_bias, attention.k_bias, attention.v_bias])

    def _rotated(self, heads: Tensor, rotations: Tensor) -> Tensor:
        """The class token and the registers have no position."""
        attention = self.block.attn
        prefix, patches = heads.tensor_split([attention.num_prefix_tokens], dim=2)
        rotated = apply_rot_embed_cat(patches, rotations, half=getattr(attention, "rotate_half", False))
        return torch.cat([prefix, rotated.to(prefix.dtype)], dim=2)


class FastTimmTransformer(FastImageTower):
    def __init__(self, tower: TimmTower) -> None:
        trunk: LibraryModule = tower.module
        if type(trunk) not in (VisionTransformer, Eva) or getattr(trunk, "rope_mixed", False):
            raise NotExactError(f"there is no fast path for this {type(trunk).__name__}")
        super().__init__(tower, map(TimmBlock, trunk.blocks))
        self.trunk: LibraryModule = trunk
        self.head = tower.head
        self.keep = 0 if trunk.attn_pool is None and trunk.global_pool == "token" else None

    def pool(self, batch: Batch) -> Tensor:
        trunk, states = self.trunk, self.last_states(batch)
        pooled = self._pooled(trunk.norm(states)) if self.keep is None else trunk.norm(states[:, None])[:, 0]
        return self.head(trunk.head(trunk.head_drop(trunk.fc_norm(pooled))))

    def rotations(self) -> Tensor | None:
        if not isinstance(self.trunk, Eva):
            return None
        return self.embed({"images": self.normalize.mean.new_zeros(1, *self.image_size, 3)}).rotations

    def embed(self, batch: Batch) -> Tokens:
        trunk, patches, images = self.trunk, self.trunk.patch_embed, self.normalize(batch["images"])
        if type(patches) is PatchEmbed and not patches.dynamic_img_pad:
            x = embed_patches(images, patches.proj)
            x = patches.norm(x.flatten(1, 2) if patches.flatten else x)
        else:
            x = patches(images)
        if isinstance(trunk, Eva):
            x, rotations = trunk._pos_embed(x)
            return Tokens(trunk.norm_pre(x), rotations=rotations)
        return Tokens(trunk.norm_pre(trunk.patch_drop(trunk._pos_embed(x))))

    def _pooled(self, tokens: Tensor) -> Tensor:
        trunk: LibraryModule = self.trunk
        if not is_plain_pool(trunk.attn_pool):
            return trunk.pool(tokens)
        if not getattr(trunk, "pool_include_prefix", True):
            tokens = tokens[:, trunk.num_prefix_tokens :]
        return latent_pool(trunk.attn_pool, tokens)


def is_plain_pool(pool: LibraryModule) -> bool:
    """Whether `latent_pool` can stand in for it."""
    is_plain = type(pool) is AttentionPoolLatent and pool.latent_len == 1 and pool.pos_embed is None
    return is_plain and isinstance(pool.k_norm, nn.Identity)


def latent_pool(pool: LibraryModule, tokens: Tensor, valid: Tensor | None = None) -> Tensor:
    key, value = split_projections(pool.kv.weight, pool.kv.bias, 2)
    x = pool.proj_drop(pool.proj(attend_from_one(pool.q(pool.latent), tokens, key, value, pool.num_heads, valid)))
    return (x if pool.mlp is None else x + pool.mlp(pool.norm(x)))[:, 0]


def _scaled(x: Tensor, gamma: Tensor | None) -> Tensor:
    return x if gamma is None else gamma * x
