"""Comparisons, conjugates and activations that PyTorch has no rule for."""

from typing import Any

from batchrules.authoring import Batched, Family, OpOverload, aten, broadcast_batch

family = Family("pointwise")

family.pointwise(aten._conj_physical, aten._neg_view, aten._add_relu)
family.composite(aten.subtract)


@family.rule(aten.isclose, with_op=True)
def isclose(
    op: OpOverload, a: Batched, b: Batched, rtol: float, atol: float, equal_nan: bool
) -> Batched:
    if equal_nan and a.device == b.device:  # The kernel may mark NaNs in a tensor of a's shape.
        a = Batched(a.expand())
    return broadcast_batch(op, a, b, rtol, atol, equal_nan)


@family.rule(aten.glu_jvp, aten.glu_backward_jvp, with_op=True)
def glu_tangent(op: OpOverload, *args: Any) -> Batched:
    *operands, dim = args
    return Batched(op(*(x.expand() for x in operands), operands[0].physical_dim(dim)))
