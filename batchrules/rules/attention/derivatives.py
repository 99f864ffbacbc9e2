"""Scaled dot-product attention. PyTorch's math backend has every derivative."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, ask, aten, gradients, only
from batchrules.rules.attention.unfused import unfused_attention

family = Family("derivatives")

_HEADS = 1


@family.rewrite(aten.scaled_dot_product_attention, when=only.beyond_one_reverse_pass)
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    operands = query, key, value, mask
    # A transform of the cotangent alone counts too, since the GPU kernels' backward has no formula.
    is_wanted = ask.beyond_one_reverse_pass() and ask.derivative_order(*operands)
    if not (is_wanted and _is_well_formed(*operands)):
        return NotImplemented
    return unfused_attention(*operands, *args, **kwargs)


@family.backward_formula(aten._scaled_dot_product_flash_attention_for_cpu_backward)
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
