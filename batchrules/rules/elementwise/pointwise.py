"""Comparisons, conjugates and activations that PyTorch has no rule for."""

from typing import Any

from batchrules.authoring import Batched, Family, OpOverload, aten

family = Family("pointwise")

family.pointwise(
    aten.isclose, aten._conj_physical, aten._neg_view, aten._add_relu, aten.mish_backward
)
family.composite(aten.subtract)


@family.rule(aten.glu_jvp, aten.glu_backward_jvp, with_op=True)
def glu_tangent(op: OpOverload, *args: Any) -> Batched:
    *operands, dim = args
    return Batched(op(*(x.expand() for x in operands), operands[0].physical_dim(dim)))
