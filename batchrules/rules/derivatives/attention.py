"""Scaled dot-product attention. PyTorch's math backend has every derivative."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from batchrules._torch.backwards import gradients
from batchrules.core.ops import aten
from batchrules.core.registry import rewrite
from batchrules.rules._attention import unfused_attention
from batchrules.rules._orders import beyond_one_reverse_pass
from batchrules.rules.derivatives.backward import backward_formula

_HEADS = 1


@rewrite(aten.scaled_dot_product_attention)
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    if not (beyond_one_reverse_pass() and _is_well_formed(query, key, value, mask)):
        return NotImplemented
    return unfused_attention(query, key, value, mask, *args, **kwargs)


@backward_formula(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor | None, ...]:
    options = {"scale": scale, "enable_gqa": key.size(_HEADS) != query.size(_HEADS)}

    def forward(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return unfused_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)

    return gradients(forward, (query, key, value), grad, [True] * 3)


def _is_well_formed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Anything else is left to PyTorch to refuse."""
    return all(
        x.dim() >= 2 and x.dtype == query.dtype and not x.is_nested for x in (query, key, value)
    ) and (mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype))
