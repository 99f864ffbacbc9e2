"""The fused ops that ``MultiheadAttention`` and ``TransformerEncoderLayer`` call in eval mode.

They have neither a rule nor a derivative. The modules call them when nothing requires grad,
which batching hides, so where a gradient is recorded these compute what the ordinary path does.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import Family, ask, aten

family = Family("attention")

KEY_PADDING = 1  # The ``mask_type`` of a mask of shape (N, S).


def needs_ordinary_ops() -> bool:
    """The fused ops and nested tensors neither batch nor carry a tangent."""
    return not {"Vmap", "Jvp"}.isdisjoint(ask.transforms())


@family.rewrite(aten._native_multi_head_attention)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> Any:
    operands = query, key, value, qkv_weight, qkv_bias, out_weight, out_bias
    if not needs_ordinary_ops() or query.is_nested or ask.is_constant(*operands, mask):
        return NotImplemented
    if query.dim() != 3 or not query.shape == key.shape == value.shape:
        raise RuntimeError("expected a 3-D query, key and value of one shape")
    is_fused = not ask.records_grad(*operands)
    q, k, v = _project((query, key, value), qkv_weight, qkv_bias, heads)
    bias = _bias(mask, mask_type, q.dtype, is_fused)
    if not need_weights:
        return F.linear(_attend(q, k, v, bias, is_fused), out_weight, out_bias), None
    scores = (q / math.sqrt(embed_dim // heads)) @ k.mT
    if bias is not None:
        scores = scores.masked_fill(bias.isneginf(), -math.inf) if is_fused else scores + bias
    weights = scores.softmax(-1)
    out = F.linear(_join_heads(weights @ v), out_weight, out_bias)
    return out, weights.mean(1) if average_weights else weights


@family.rewrite(aten._transformer_encoder_layer_fwd)
def encoder_layer(
    src: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    weight_1: Tensor,
    bias_1: Tensor,
    weight_2: Tensor,
    bias_2: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Any:
    if not needs_ordinary_ops() or src.is_nested:
        return NotImplemented
    norms = (norm_weight_1, norm_bias_1), (norm_weight_2, norm_bias_2)
    linears = qkv_weight, qkv_bias, out_weight, out_bias, weight_1, bias_1, weight_2, bias_2
    operands = src, *linears, *norms[0], *norms[1]
    if ask.is_constant(*operands, mask):
        return NotImplemented
    is_fused = not ask.records_grad(*operands)

    def attention(x: Tensor) -> Tensor:
        q, k, v = _project((x, x, x), qkv_weight, qkv_bias, heads)
        bias = _bias(mask, mask_type, q.dtype, is_fused)
        return F.linear(_attend(q, k, v, bias, is_fused), out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, weight_1, bias_1)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), weight_2, bias_2)

    x = src
    for block, norm in zip((attention, feed_forward), norms, strict=True):
        update = block(F.layer_norm(x, (embed_dim,), *norm, eps) if norm_first else x)
        # The fused op adds in place, which under autocast keeps the lower precision.
        x = (x + update).to(update.dtype) if is_fused else x + update
        x = x if norm_first else F.layer_norm(x, (embed_dim,), *norm, eps)
    return x


def _project(inputs: tuple[Tensor, ...], weight: Tensor, bias: Tensor, heads: int) -> list[Tensor]:
    """The query, key and value, each as (N, heads, length, features)."""
    query, key, value = inputs
    if query is key is value:
        projected = F.linear(query, weight, bias).chunk(3, -1)
    else:
        projected = tuple(map(F.linear, inputs, weight.chunk(3), bias.chunk(3)))
    return [x.unflatten(-1, (heads, x.size(-1) // heads)).transpose(1, 2) for x in projected]


def _bias(
    mask: Tensor | None, mask_type: int | None, dtype: torch.dtype, is_fused: bool
) -> Tensor | None:
    """What to add to the scores. The fused op takes every non-zero of a mask to mean -inf."""
    if mask is None:
        return None
    if is_fused or mask.dtype == torch.bool:
        mask = torch.where(mask.bool(), -math.inf, 0.0)
    return (mask[:, None, None] if mask_type == KEY_PADDING else mask).to(dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_fused: bool) -> Tensor:
    out = F.scaled_dot_product_attention(q, k, v, bias)
    if is_fused and bias is not None:  # There, a query that may see no key gives NaN.
        out = out.masked_fill(bias.amax(-1, keepdim=True).isneginf(), math.nan)
    return _join_heads(out)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
