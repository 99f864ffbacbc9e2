"""Attention in ordinary ops."""

import math
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import TORCH_RELEASE, aten, decompose

# In the fused CPU kernel; the math backend never took both.
TAKES_CAUSAL_WITH_MASK = TORCH_RELEASE < (2, 14)


def unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    **options: Any,
) -> Tensor:
    """``scaled_dot_product_attention`` by its math backend, for one call and one thread."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    if mask is not None and is_causal and TAKES_CAUSAL_WITH_MASK:
        shape = (query.size(-2), key.size(-2))
        is_seen = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
        mask, is_causal = torch.where(is_seen, mask, -math.inf), False
    is_blind = None
    if mask is not None:  # For a query that sees no key, the gradient of softmax's tangent is NaN.
        is_blind = mask.isneginf().all(-1, keepdim=True)
        mask = mask.masked_fill(is_blind, 0)
    # Run from here, above the transforms, its dropout obeys every vmap's randomness.
    unfused = aten._scaled_dot_product_attention_math.default
    arguments = (query, key, value, mask, dropout_p, is_causal)
    out = decompose(unfused, *arguments, **options)[0]
    return out if is_blind is None else out.masked_fill(is_blind, 0)
