"""``addmm`` and its kin: ``beta * addend + alpha * product``."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, aten, only, per_sample, rehearse

family = Family("addmm")

_OPS = (aten.addmm.default, aten.addmv, aten.addbmm, aten.baddbmm.default)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@family.rule(
    *_OPS,
    replaces="passes a NaN in the addend on although beta is 0",
    with_op=True,
    when=only.equal("beta", 0),
)
def ignored_addend(
    op: OpOverload, addend: Batched, a: Batched, b: Batched, *, beta: Any, alpha: Any
) -> Any:
    """With ``beta=0`` the addend may hold anything."""
    zero = torch.zeros((), dtype=addend.dtype, device=addend.device)
    if ask.records_grad(addend.value):  # Its gradient is zero, not absent.
        zeros = Batched(addend.value.where(zero.bool(), zero), addend.dim, addend.batch_size)
    elif op is aten.addmm.default:
        zeros = Batched(zero.expand(addend.shape), None, addend.batch_size)
    else:
        return NotImplemented
    return per_sample(op, zeros, a, b, alpha=alpha).contiguous()


def _scales_by_floats(*_: Tensor, **scales: Any) -> bool:
    return any(isinstance(scale, float) for scale in scales.values())


@family.rule(
    *_OPS,
    replaces="returns floats for integer operands and float scales",
    with_op=True,
    when=only.dtype("self", *_INTEGERS) & _scales_by_floats,
)
def integer_scales(op: OpOverload, *operands: Batched, beta: Any, alpha: Any) -> Any:
    """The kernels truncate the scales."""
    rehearse(op, *operands, beta=beta, alpha=alpha)
    return per_sample(op, *operands, beta=int(beta), alpha=int(alpha))


@family.rewrite(aten.linear, with_op=True, when=only.strided("bias") & only.batched("bias"))
def dense_bias(op: OpOverload, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A bias batched along its last dim would pass that layout to a result that callers view."""
    return op(x, weight, bias.contiguous())
