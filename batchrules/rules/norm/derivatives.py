"""Layer, batch, instance and group normalisation.

PyTorch's tangent takes the saved mean and deviation for constants. It is right, but its own
derivatives are silently wrong. On 2.14, batch norm's second reverse pass also raises under vmap.
And in float16 the tangent overflows where the deviation is small.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import (
    Family,
    OpOverload,
    ask,
    aten,
    laid_out_like,
    map_tensors,
    only,
    rehearse,
)
from batchrules.rules.norm.standardize import standardize

family = Family("derivatives")

_CHANNELS = 1


@family.rewrite(aten.layer_norm, when=only.beyond_one_reverse_pass)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    if not _needs_formula(x, weight, bias):
        return NotImplemented
    fused = rehearse(aten.layer_norm, x, shape, weight, bias, eps)
    out = _normalize(x, list(range(-len(shape), 0)), weight, bias, eps)
    return out.to(fused.dtype).contiguous()


@family.rewrite(
    aten.batch_norm, aten.instance_norm, with_op=True, when=only.beyond_one_reverse_pass
)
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


@family.rewrite(aten.group_norm, with_op=True, when=only.forward_mode)
def group_norm(
    op: OpOverload, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> Tensor:
    """This tangent has the right derivatives, but cannot infer a size in an empty batch."""
    if not (ask.has_tangent(x, weight, bias) and x.numel()):
        return NotImplemented
    if x.dtype != torch.float16 and all(vmap.batch_size for vmap in ask.vmaps()):
        return NotImplemented
    fused = op(x.detach(), groups, *map_tensors(Tensor.detach, (weight, bias)), *rest)
    grouped = x.reshape(x.size(0), groups, x[0].numel() // groups)
    out = _normalize(grouped, [2], None, None, rest[0]).view(x.shape)
    out = _affine(out, _per_channel(weight, x), _per_channel(bias, x))
    return laid_out_like(fused, out.to(fused.dtype))


def _needs_formula(x: Tensor, *parameters: Tensor | None) -> bool:
    """For a constant ``x``, the mean and the deviation are constants indeed."""
    if x.dtype == torch.float16 and ask.has_tangent(x) and not x.is_nested:
        return x.numel() > 0
    tensors = x, *(parameter for parameter in parameters if parameter is not None)
    is_second_order = ask.derivative_order() > 1 or ask.tangent_is_differentiated(*tensors)
    varies = is_second_order and (ask.derivative_order(x) > 0 or ask.plain_autograd_records(x))
    return varies and ask.derivative_order(*tensors) > 0 and not x.is_nested and x.numel() > 0


def _normalize(
    x: Tensor, dims: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    out = standardize(x.to(torch.promote_types(x.dtype, torch.float32)), dims, eps=eps)
    return _affine(out, weight, bias)


def _affine(out: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    # The tangent of the tangent may be a symbolic zero, which no later op could write to.
    return out.clone() if ask.transforms().count("Jvp") > 1 else out


def _per_channel(vector: Tensor | None, x: Tensor) -> Tensor | None:
    return None if vector is None else vector[(..., *[None] * (x.dim() - _CHANNELS - 1))]
