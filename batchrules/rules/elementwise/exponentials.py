"""``exp``, ``tanh`` and ``logsumexp`` on the CPUs where ATen's come from a slow path of MKL."""

from __future__ import annotations

import math
from typing import Any

from batchrules import native
from batchrules.authoring import Batched, Family, OpOverload, aten, only
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("pointwise")

_WHY = "is several times slower on AMD's CPUs"
_PAYS = native.UNTUNED_MKL & only.large(WORTH_PYTHON) & only.cpu("self")


@family.rule(aten.exp.default, aten.tanh.default, replaces=_WHY, with_op=True, when=_PAYS)
def exponential(op: OpOverload, x: Batched) -> Any:
    """Slices in another layout would pass that on to the result."""
    if not (native.serves_directly(x.value) and x.move().is_contiguous()):
        return NotImplemented
    return Batched(native.elementwise.computed(op.overloadpacket.__name__, x.move()))


@family.rule(aten.logsumexp.default, replaces=_WHY, when=_PAYS)
def logsumexp(x: Batched, dims: list[int], keepdim: bool) -> Any:
    if not (native.serves_directly(x.value) and x.move().is_contiguous()):
        return NotImplemented
    if not (dims and x.ndim and x.value.numel()):
        return NotImplemented
    batch, dims = x.move(), [*map(x.physical_dim, dims)]
    # Taking an infinite peak out would turn its own term into NaN.
    peaks = batch.amax(dims, keepdim=True).nan_to_num_(math.nan, 0, 0)
    terms = native.elementwise.computed("exp", batch - peaks, in_place=True)
    result = terms.sum(dims, keepdim=True).log_().add_(peaks)
    return Batched(result if keepdim else result.squeeze(dims))
