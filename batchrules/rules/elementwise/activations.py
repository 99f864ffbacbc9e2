"""``silu`` and ``mish`` on the CPU, whose backward under ``grad`` is a chain of passes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from batchrules import native
from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    aten,
    broadcast_batch,
    gradients,
    only,
    with_backward,
)
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("pointwise")

_BACKWARDS = {
    aten.silu.default: aten.silu_backward.default,
    aten.mish.default: aten.mish_backward.default,
}


@family.rewrite(
    *_BACKWARDS,
    with_op=True,
    when=only.innermost("Grad") & only.batched("self") & only.large(WORTH_PYTHON),
)
def keep_the_fused_backward(op: OpOverload, x: Tensor) -> Any:
    """``grad`` asks for a backward that can be differentiated, although nothing will."""
    if (
        not (x.is_cpu and x.is_floating_point() and ask.is_differentiated(x))
        or ask.beyond_one_reverse_pass()
        or not ask.allows_reverse_only_function()
    ):
        return NotImplemented

    def backward(wanted: Any, grad: Tensor, x: Tensor) -> Any:
        if ask.backward_is_differentiated(x) or ask.plain_autograd_records(grad, x):
            return gradients(op, (x,), grad, wanted)
        return (_BACKWARDS[op](grad, x),)

    return with_backward(lambda x: (op(x),), backward, x)


@family.rule(
    aten.mish.default,
    replaces="is several times slower on the CPU",
    when=native.BUILT & only.large(WORTH_PYTHON),
)
def mish(x: Batched) -> Any:
    if not _suits_kernel(x):
        return NotImplemented
    return Batched(native.elementwise.computed("mish", x.move()))


@family.rule(aten.mish_backward, with_op=True)
def mish_backward(op: OpOverload, grad: Batched, x: Batched) -> Any:
    if grad.shape != x.shape or not _suits_kernel(grad, x):
        return broadcast_batch(op, grad, x)
    return Batched(native.elementwise.computed("mish_backward", grad.move(), x.move()))


def _suits_kernel(*operands: Batched) -> bool:
    """Slices in another layout would pass that on to the result."""
    is_bare = native.serves_directly(*(x.value for x in operands))
    return is_bare and all(not x.is_shared and x.move().is_contiguous() for x in operands)
