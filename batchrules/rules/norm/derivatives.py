"""Layer, batch and instance normalisation.

PyTorch's tangent takes the saved mean and deviation for constants. It is right, but its own
derivatives are silently wrong. On 2.14, batch norm's second reverse pass also raises under vmap.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, OpOverload, ask, aten, laid_out_like, map_tensors, rehearse
from batchrules.rules.norm.standardize import standardize

family = Family("derivatives")

_CHANNELS = 1


@family.rewrite(aten.layer_norm)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    if not _needs_formula(x, weight, bias):
        return NotImplemented
    fused = rehearse(aten.layer_norm, x, shape, weight, bias, eps)
    out = _normalize(x, list(range(-len(shape), 0)), weight, bias, eps)
    return out.to(fused.dtype).contiguous()


@family.rewrite(aten.batch_norm, aten.instance_norm, with_op=True)
def channel_norm(
    op: OpOverload, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> Tensor:
    _, _, uses_own_statistics, _, eps, _ = rest
    if not (uses_own_statistics and _needs_formula(x, weight, bias)):
        return NotImplemented
    fused = op(*map_tensors(Tensor.detach, (x, weight, bias)), *rest)  # Updates the statistics.
    dims = [*([0] if op is aten.batch_norm.default else []), *range(_CHANNELS + 1, x.dim())]
    out = _normalize(x, dims, _per_channel(weight, x), _per_channel(bias, x), eps)
    return laid_out_like(fused, out.to(fused.dtype))


def _needs_formula(x: Tensor, *parameters: Tensor | None) -> bool:
    """For a constant ``x``, the mean and the deviation are constants indeed."""
    tensors = x, *(parameter for parameter in parameters if parameter is not None)
    is_second_order = ask.derivative_order() > 1 or ask.tangent_is_differentiated(*tensors)
    varies = is_second_order and (ask.derivative_order(x) > 0 or ask.plain_autograd_records(x))
    return varies and ask.derivative_order(*tensors) > 0 and not x.is_nested and x.numel() > 0


def _normalize(
    x: Tensor, dims: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    out = standardize(x.to(torch.promote_types(x.dtype, torch.float32)), dims, eps=eps)
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def _per_channel(vector: Tensor | None, x: Tensor) -> Tensor | None:
    return None if vector is None else vector[(..., *[None] * (x.dim() - _CHANNELS - 1))]
