"""The usual decoder: a causal transformer that also attends to the picture."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clipmill.errors import InputError
from clipmill.models.captioning.parts import Decoder, DecoderSizes, State

Size = Annotated[int, Field(gt=0, le=1 << 16)]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class TransformerDecoder(Decoder):
    text_position_table = "positions"  # resized for another context length

    def __init__(
        self,
        sizes: DecoderSizes,
        width: Size | None = None,
        layers: Annotated[int, Field(gt=0, le=256)] | None = None,
        heads: Size | None = None,
        dropout: Dropout = 0.0,
    ) -> None:
        super().__init__()
        width, heads = width or sizes.width, heads or sizes.heads
        if width % heads:
            raise InputError(f"--decoder-args: {heads} heads do not divide a width of {width}. Give another heads=N.")
        embedding_width = sizes.embedding_width or width
        self.embedding = nn.Embedding(sizes.vocabulary, embedding_width)
        self.widen = nn.Identity() if embedding_width == width else nn.Linear(embedding_width, width, bias=False)
        self.positions = nn.Parameter(0.02 * torch.randn(sizes.context_length, width))
        self.image_norm = nn.LayerNorm(sizes.image_width)
        self.blocks = nn.ModuleList(
            _Block(width, sizes.image_width, heads, dropout) for _ in range(layers or sizes.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, sizes.vocabulary)
        self._recomputes = False
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: Tensor, image: Tensor) -> Tensor:
        states, image = self._embed(tokens, 0), self.image_norm(image)
        for block in self.blocks:
            states = checkpoint(block, states, image, use_reentrant=False) if self._recomputes else block(states, image)
        return self.norm(states)

    def read(self, image: Tensor) -> State:
        image = self.image_norm(image)
        return {str(number): block.look.keys_and_values(image) for number, block in enumerate(self.sharding_units())}

    def step(self, tokens: Tensor, picture: State, cache: State) -> tuple[Tensor, State]:
        states, grown = self._embed(tokens[:, None], cache["0"].shape[-2] if cache else 0), {}
        for name, block in zip(picture, self.sharding_units(), strict=True):
            states, grown[name] = block.advance(states, picture[name], cache.get(name))
        return self.norm(states[:, 0]), grown

    def sharding_units(self) -> list["_Block"]:
        return [block for block in self.blocks if isinstance(block, _Block)]

    def set_grad_checkpointing(self) -> None:
        self._recomputes = True

    def no_weight_decay(self) -> set[str]:
        return {"positions"}

    def _embed(self, tokens: Tensor, first: int) -> Tensor:
        return self.widen(self.embedding(tokens)) + self.positions[first : first + tokens.shape[1]]


class _Attention(nn.Module):
    def __init__(self, width: int, source_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(source_width, 2 * width, bias=False)  # softmax would ignore the keys'
        self.out = nn.Linear(width, width)

    def keys_and_values(self, source: Tensor) -> Tensor:
        """Batch x 2 x heads x length x the width of a head."""
        return self.key_value(source).unflatten(2, (2, self.heads, -1)).permute(0, 2, 3, 1, 4)

    def forward(self, states: Tensor, keys_and_values: Tensor, *, is_causal: bool = False) -> Tensor:
        queries = self.query(states).unflatten(2, (self.heads, -1)).transpose(1, 2)
        keys, values = keys_and_values.unbind(1)
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=is_causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, width: int, image_width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.recall_norm, self.recall = nn.LayerNorm(width), _Attention(width, width, heads)
        self.look_norm, self.look = nn.LayerNorm(width), _Attention(width, image_width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, image: Tensor) -> Tensor:
        return self.advance(states, self.look.keys_and_values(image), None)[0]

    def advance(self, states: Tensor, picture: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        """Whole rows, or one more token after the `past` keys and values. Also returns all of those."""
        normed = self.recall_norm(states)
        own = self.recall.keys_and_values(normed)
        own = own if past is None else torch.cat([past, own], dim=-2)
        states = states + self.dropout(self.recall(normed, own, is_causal=past is None))
        states = states + self.dropout(self.look(self.look_norm(states), picture))
        return states + self.dropout(self.mlp(self.mlp_norm(states))), own
