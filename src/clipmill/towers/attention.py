"""Attention for the fast paths."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def split_projections(weight: Tensor, bias: Tensor | None, count: int) -> list[Projection]:
    """Of a fused layer, such as queries, keys and values in one."""
    biases = [None] * count if bias is None else bias.chunk(count)
    return list(map(Projection, weight.chunk(count), biases))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From batch x tokens x width to batch x heads x tokens x the width of a head."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """From split heads, to batch x queries x width. `mask` is added to the scores."""
    if queries.device.type != "cpu" or values.dtype != torch.bfloat16:
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
    else:  # two plain products beat the CPU's fused kernel, whose bfloat16 backward is slow
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(-1, -2)
        mixed = (scores if mask is None else scores + mask).softmax(dim=-1) @ values
    return mixed.transpose(1, 2).flatten(2)


def attend_from_one(
    query: Tensor, tokens: Tensor, key: Projection, value: Projection, heads: int, valid: Tensor | None = None
) -> Tensor:
    """Attention of one projected query in each row, batch x 1 x width, over tokens that are not yet projected.

    Matrix products associate. So the key projection is applied to the query, and the value projection to each head's
    weighted mean of the tokens, and neither is applied to every token. Tokens that are not `valid` are padding.
    """
    query = query.reshape(len(query), heads, -1)
    query = query * query.shape[-1] ** -0.5
    folded = torch.einsum("bhd,hdw->bhw", query, key.weight.unflatten(0, (heads, -1)))
    scores = folded @ tokens.transpose(1, 2)
    if valid is not None:
        scores = scores.masked_fill(~valid[:, None], -torch.inf)
    if key.bias is not None:  # softmax ignores it, but DDP expects its gradient, which is zero
        scores = scores + 0 * key.bias.sum().to(scores.dtype)
    mixed = torch.einsum("bhw,hdw->bhd", scores.softmax(-1) @ tokens, value.weight.unflatten(0, (heads, -1)))
    mixed = mixed.flatten(1)[:, None]
    return mixed if value.bias is None else mixed + value.bias.to(mixed.dtype)
