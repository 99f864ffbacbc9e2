"""Writing a result into the target of an in-place op."""

import torch
from torch import Tensor

from batchrules._torch import layers
from batchrules.authoring import ask


def assign(target: Tensor, values: Tensor) -> Tensor:
    """``target.copy_(values)``, which ``functionalize`` would leave without a derivative."""
    if "Functionalize" not in layers.transforms():
        return target.copy_(values)
    if not (ask.records_grad(target, values) or ask.has_tangent(target, values)):
        return target.copy_(values)
    values = values.to(target, copy=True)
    everywhere = torch.ones((), dtype=torch.bool, device=target.device)
    # Adding to -0.0 changes no value, not even the sign of a zero.
    return target.masked_fill_(everywhere, -0.0).add_(values)
