"""Randomized leaky ReLU, which PyTorch refuses under vmap, in evaluation too.

The slopes come from ``torch.rand``, so they follow vmap's ``randomness``: with "same", all slices
have one slope for each position.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import Family, OpOverload, ask, assign, aten

family = Family("rrelu")

family.decomposes(aten.rrelu_with_noise_backward)


@family.rewrite(aten.rrelu, aten.rrelu_, with_op=True)
def rrelu(
    op: OpOverload, x: Tensor, lower: float, upper: float, training: bool, generator: Any
) -> Any:
    if ask.under_vmap() and not (math.isfinite(upper - lower) and lower <= upper):
        raise RuntimeError(f"rrelu needs finite bounds, the lower first, but got {lower}, {upper}")
    return rrelu_with_noise(op, x, None, lower, upper, training, generator)


@family.rewrite(aten.rrelu_with_noise, aten.rrelu_with_noise_, with_op=True)
def rrelu_with_noise(
    op: OpOverload,
    x: Tensor,
    noise: Tensor | None,
    lower: float,
    upper: float,
    training: bool,
    generator: Any,
) -> Any:
    if not ask.under_vmap():
        return NotImplemented
    in_place = op.overloadpacket in (aten.rrelu_, aten.rrelu_with_noise_)
    if not training:
        result = F.leaky_relu(x, (lower + upper) / 2, in_place)
        return result if in_place else result.contiguous()
    draws = torch.rand(x.shape, generator=generator, dtype=x.dtype, device=x.device)
    slopes = torch.where(x <= 0, lower + (upper - lower) * draws, 1)
    if noise is not None:
        assign(noise, slopes)
    return x.mul_(slopes) if in_place else (x * slopes).contiguous()
