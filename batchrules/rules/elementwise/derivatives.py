"""Activations whose backward kernel has no derivative."""

import torch
from torch import Tensor

from batchrules.authoring import Family, ask, aten, only

family = Family("derivatives")


@family.rewrite(
    aten.hardsigmoid.default,
    when=only.beyond_one_reverse_pass & (lambda x: ask.derivative_order(x) > 1),
)
def hardsigmoid(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    return torch.where(x.abs() < 3, (x + 3) / 6, aten.hardsigmoid(x.detach()))
