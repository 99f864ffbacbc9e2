"""``narrow`` at a start that is a tensor."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, ask, aten
from batchrules.rules.shape.window import window

family = Family("narrow")


@family.rewrite(aten.narrow.Tensor)
def narrow(x: Tensor, dim: int, start: Tensor, length: int) -> Any:
    """No strides describe windows at different starts, so at a batched start this is a copy."""
    if not ask.under_vmap():
        return NotImplemented
    if start.dim() or start.dtype == torch.bool or start.is_floating_point() or start.is_complex():
        raise RuntimeError("start must be an 0-dim integral Tensor.")
    if not ask.batch_levels(start):
        return x.narrow(dim, int(start), length)
    x.detach().narrow(dim, 0, length)  # Refuses a wrong dim or length as the loop does.
    start = start.long().unsqueeze(0)
    first = torch.where(start < 0, start + x.size(dim), start)
    if ask.has_values(start):
        misfits = torch.where((first < 0) | (first > x.size(dim) - length), start, 0)
        x.detach().narrow(dim, next(filter(None, ask.all_values(misfits)), 0), length)
    index = first.to(x.device) + torch.arange(length, device=x.device)
    return window(x, dim, index)
