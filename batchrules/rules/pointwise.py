"""Comparisons, conjugates and activations that PyTorch has no rule for."""

from typing import Any

from batchrules._torch.dispatcher import OpOverload
from batchrules.authoring.patterns import composite, pointwise
from batchrules.core.batched import Batched
from batchrules.core.ops import aten, lacking
from batchrules.core.registry import rule_for_each

pointwise(aten.isclose, aten._conj_physical, aten._neg_view, aten._add_relu, aten.mish_backward)
composite(aten.subtract)


@rule_for_each(*lacking(aten.glu_jvp, aten.glu_backward_jvp))
def glu_tangent(op: OpOverload, *args: Any) -> Batched:
    *operands, dim = args
    return Batched(op(*(x.expand() for x in operands), operands[0].physical_dim(dim)))
