"""Forward mode where the value is batched and the tangent is not, as in ``vmap(jacfwd(f))``.

A linear op passes a shared tangent on. A write to its result then updates that tangent in place,
differently in each slice, and PyTorch refuses. So each slice gets a tangent of its own.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batchrules.authoring import Batched, Family, OpOverload, ask, aten, only, peel

family = Family("tangents")

# Under jacfwd one tangent is a whole Jacobian, and a copy per slice multiplies the work of the
# linear ops that follow. Past this many elements in all, only a clone gets one.
_MOST_COPIED = 2**20


def _lacks_own_tangent(tangent: Tensor, value: Tensor) -> bool:
    of_value, of_tangent = ask.batch_levels(value), ask.batch_levels(tangent)
    if "Functionalize" in ask.transforms() and (
        ask.derivative_order() or ask.records_grad(tangent)
    ):
        return False  # The copy would have no derivative.
    if _is_view(value) and _is_view(tangent):  # It must go on sharing the tangent of its base.
        return False
    if of_tangent <= of_value:
        return True
    sizes = (vmap.batch_size for vmap in ask.vmaps() if vmap.level in of_value | of_tangent)
    copied = value.numel() * math.prod(sizes)
    return isinstance(copied, int) and copied <= _MOST_COPIED


def _is_view(x: Tensor) -> bool:
    *_, plain = peel(x)
    return plain._base is not None


@family.rule(
    aten._has_same_storage_numel,
    replaces="lets slices share a tangent, which no in-place op can then update",
    when=only.batched(1, beyond=0) & _lacks_own_tangent,
    takes_empty_batch=True,
)
def own_tangent(tangent: Batched, value: Batched) -> bool:
    """Autograd asks this of each new tangent. On a no, it copies that into the value's layout."""
    return False


@family.rewrite(aten.clone, with_op=True, when=only.innermost("Jvp") & only.batched("self"))
def clone(op: OpOverload, x: Tensor, *, memory_format: torch.memory_format | None) -> Any:
    """A clone is there to be written to, whatever its size."""
    if x.layout != torch.strided:
        return NotImplemented
    value, tangent = forward_ad.unpack_dual(x)
    if tangent is None or ask.batch_levels(value) <= ask.batch_levels(tangent):
        return NotImplemented
    copy = value.clone(memory_format=memory_format or torch.preserve_format)
    # A dual is a view, and the backward of a write to a view fails on a shared cotangent.
    return forward_ad.make_dual(copy, torch.zeros_like(copy) + tangent).clone()
