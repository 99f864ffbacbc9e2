"""``addmm`` and its kin: ``beta * addend + alpha * product``."""

from typing import Any

import torch
from torch import Tensor

from batchrules._torch import layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.authoring.patterns import per_sample, refuse
from batchrules.core.batched import Batched
from batchrules.core.ops import aten
from batchrules.core.registry import rewrite_for_each, rule_for_each

_OPS = (aten.addmm.default, aten.addmv, aten.addbmm, aten.baddbmm.default)


@rule_for_each(*_OPS, when=lambda *_, beta=1, **__: beta == 0)
def ignored_addend(
    op: OpOverload, addend: Batched, a: Batched, b: Batched, *, beta: Any, alpha: Any
) -> Any:
    """With ``beta=0`` the addend may hold anything, but PyTorch's ``addmm`` rule passes NaN on."""
    zero = torch.zeros((), dtype=addend.dtype, device=addend.device)
    if layers.records_grad(addend.value):  # Its gradient is zero, not absent.
        zeros = Batched(addend.value.where(zero.bool(), zero), addend.dim, addend.batch_size)
    elif op is aten.addmm.default:
        zeros = Batched(zero.expand(addend.shape), None, addend.batch_size)
    else:
        return NotImplemented
    return per_sample(op, zeros, a, b, alpha=alpha)


def _scales_integers_by_floats(addend: Tensor, *_: Tensor, **scales: Any) -> bool:
    is_exact = not (addend.is_floating_point() or addend.is_complex())
    return is_exact and any(isinstance(scale, float) for scale in scales.values())


@rule_for_each(*_OPS, when=_scales_integers_by_floats)
def integer_scales(op: OpOverload, *operands: Batched, beta: Any, alpha: Any) -> Any:
    """The kernels truncate the scales. PyTorch's rule would return floats."""
    refuse(op, *operands, beta=beta, alpha=alpha)
    return per_sample(op, *operands, beta=int(beta), alpha=int(alpha))


def _has_strided_batched_bias(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return bias is not None and not bias.is_contiguous() and bool(layers.batch_levels(bias))


@rewrite_for_each(aten.linear, when=_has_strided_batched_bias)
def dense_bias(op: OpOverload, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A bias batched along its last dim would pass that layout to a result that callers view."""
    return op(x, weight, bias.contiguous())
