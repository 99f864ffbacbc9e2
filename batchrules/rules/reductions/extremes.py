"""``min`` and ``max`` along a dim. To find the index, ATen's CPU kernel goes value by value."""

import math
from typing import Any

from torch import Tensor

from batchrules import native
from batchrules.authoring import Batched, Family, OpOverload, ask, aten, only
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("reductions")

# The kernel's vectors lie along the dim if it is the last, and otherwise across what follows it.
_FULL_VECTOR = 16
# A condition sees only the values that were selected, which are far fewer than the zeros.
_MANY_SELECTED = WORTH_PYTHON // 32


@family.rule(
    aten.min.dim,
    aten.max.dim,
    replaces="is several times slower on the CPU",
    with_op=True,
    when=native.BUILT & only.large(WORTH_PYTHON),
)
def extreme_along(op: OpOverload, x: Batched, dim: int, keepdim: bool) -> Any:
    if not -x.ndim <= dim < x.ndim:
        return NotImplemented
    batch, dim = x.move(), x.physical_dim(dim)
    if not (native.serves_directly(batch) and batch.is_contiguous()):
        return NotImplemented
    size, inner = batch.size(dim), math.prod(batch.shape[dim + 1 :])
    if not 1 < size <= native.extremes.LONGEST or (size if inner == 1 else inner) < _FULL_VECTOR:
        return NotImplemented
    index = native.extremes.index(batch, dim, is_max=op is aten.max.dim)
    results = batch.gather(dim, index), index
    return tuple(Batched(result if keepdim else result.squeeze(dim)) for result in results)


@family.rewrite(
    aten.value_selecting_reduction_backward,
    when=only.batched("grad") & only.large(_MANY_SELECTED),
)
def spread_gradient(grad: Tensor, dim: int, index: Tensor, sizes: list[int], keepdim: bool) -> Any:
    """The backward of ``topk``, ``sort`` and ``median`` too. Under a transform, PyTorch's copies
    its zeros before it writes to them."""
    has_room = ask.batch_levels(index) <= ask.batch_levels(grad)
    if not (sizes and has_room and ask.allows_reverse_only_function()):
        return NotImplemented
    if not keepdim:
        grad, index = grad.unsqueeze(dim), index.unsqueeze(dim)
    return grad.new_zeros(sizes).scatter_(dim, index, grad)
