"""Forward mode where the value is batched and the tangent is not, as in ``vmap(jacfwd(f))``."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batchrules.authoring import Family, OpOverload, ask, aten

family = Family("tangents")


@family.rewrite(aten.clone, with_op=True, when=lambda *_, **__: ask.transforms()[-1] == "Jvp")
def clone(op: OpOverload, x: Tensor, *, memory_format: torch.memory_format | None) -> Any:
    """A clone is there to be written to. That updates its tangent in place, differently in each
    slice, so each slice needs a tangent of its own."""
    value, tangent = forward_ad.unpack_dual(x)
    if tangent is None or ask.batch_levels(value) <= ask.batch_levels(tangent):
        return NotImplemented
    copy = value.clone(memory_format=memory_format or torch.preserve_format)
    # A dual is a view, and the backward of a write to a view fails on a shared cotangent.
    return forward_ad.make_dual(copy, torch.zeros_like(copy) + tangent).clone()
