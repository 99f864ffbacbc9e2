"""Where vmap's gradient is not the loop's, finite differences say which is off.

They need only the forward pass, and some of eager PyTorch's backward kernels are wrong.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._torch.grad_calls import GradCall

# How many times its own error a difference quotient must lie from a slope, to rule that out.
_MARGIN = 4


class Verdict(NamedTuple):
    blames_loop: bool
    reason: str


def judge(calls: Sequence[GradCall], in_loop: Tensor, in_vmap: Tensor) -> Verdict | None:
    """For one slice's result on each side, and the calls of ``grad`` that the loop made for it.

    None if no gradient is at stake, or if finite differences cannot tell.
    """
    with contextlib.suppress(Exception):  # The function may refuse the points next to its input.
        for call in calls:
            gradients = pytree.tree_leaves(call.gradients)
            for index, gradient in enumerate(gradients):
                if gradient is in_loop:
                    return _between(call, index, in_loop, in_vmap)
        return next(filter(None, map(_against_loop, calls)), None)
    return None


def _between(call: GradCall, index: int, in_loop: Tensor, in_vmap: Tensor) -> Verdict | None:
    """The two slopes are furthest apart along the difference of the gradients."""
    apart = (_wide(in_vmap) - _wide(in_loop)).nan_to_num(1, 1, -1)
    direction = apart / apart.abs().max()
    slope, error = _slope(call, {index: direction})
    of_loop, of_vmap = (_dot(gradient, direction) for gradient in (in_loop, in_vmap))
    gap = abs(of_vmap - of_loop)
    allowed = gap / _MARGIN if math.isfinite(gap) else _MARGIN * error + 1e-3 * abs(slope)
    if not error < allowed:
        return None
    loop_agrees, vmap_agrees = (abs(found - slope) <= allowed for found in (of_loop, of_vmap))
    if loop_agrees:
        side = "side with the loop, so it is vmap's gradient that is off"
    elif vmap_agrees:
        side = "side with vmap, so it is eager PyTorch's gradient that is off"
    else:
        side = "side with neither, so both gradients are off, or the function has a kink here"
    return Verdict(
        vmap_agrees,
        f"Finite differences {side}. Along the difference of the two, the slope is {slope:.6g}; "
        f"vmap says {of_vmap:.6g} and the loop {of_loop:.6g}.",
    )


def _against_loop(call: GradCall) -> Verdict | None:
    """The result was computed from this gradient, so only the loop's is at hand."""
    gradients = pytree.tree_leaves(call.gradients)
    generator = torch.Generator().manual_seed(0)
    directions = {
        index: torch.randn(x.shape, dtype=x.dtype, device="cpu", generator=generator).to(x.device)
        for index, x in enumerate(map(_wide, gradients))
    }
    slope, error = _slope(call, directions)
    found = sum(map(_dot, gradients, directions.values()))
    size = math.sqrt(sum(_dot(gradient, _wide(gradient)) for gradient in gradients))
    rounding = max(torch.finfo(gradient.dtype).eps for gradient in gradients) ** 0.5 * size
    if not abs(found - slope) > _MARGIN * (error + rounding):
        return None
    return Verdict(
        True,
        "Finite differences say that a gradient which the loop takes on the way is off, unless the "
        f"function has a kink here. Along a random direction the slope is {slope:.6g}, and eager "
        f"PyTorch says {found:.6g}.",
    )


def _slope(call: GradCall, directions: dict[int, Tensor]) -> tuple[float, float]:
    """The best difference quotient and its error; in double precision if the function takes it."""
    try:
        return _best_quotient(call, directions, widens=True)
    except (RuntimeError, TypeError, ValueError):
        return _best_quotient(call, directions, widens=False)


def _best_quotient(
    call: GradCall, directions: dict[int, Tensor], widens: bool
) -> tuple[float, float]:
    steps = [4.0**-power for power in range(2, 11)]
    quotients, roundings = [], []
    for step in steps:
        ahead, behind = (_value(call, directions, sign * step, widens) for sign in (1, -1))
        quotients.append((ahead.item() - behind.item()) / (2 * step))
        roundings.append(torch.finfo(ahead.dtype).eps * abs(ahead.item()) / step)
    estimates = (
        (finer, abs(finer - coarser) + rounding)
        for (coarser, finer), rounding in zip(
            itertools.pairwise(quotients), roundings[1:], strict=True
        )
    )
    return min((pair for pair in estimates if math.isfinite(pair[1])), key=lambda pair: pair[1])


def _value(call: GradCall, directions: dict[int, Tensor], step: float, widens: bool) -> Tensor:
    """The function's value, with each differentiated tensor moved along its direction, if any."""

    def copy(x: Tensor) -> Tensor:
        return (_wide(x) if widens else x.detach()).clone()

    args, kwargs = pytree.tree_map_only(Tensor, copy, (call.args, call.kwargs))
    argnums: Any = call.argnums if isinstance(call.argnums, tuple) else (call.argnums,)
    primals = pytree.tree_leaves([args[argnum] for argnum in argnums])
    for index, direction in directions.items():
        primals[index].add_(direction, alpha=step)
    result = call.func(*args, **kwargs)
    return (result[0] if call.has_aux else result).detach()


def _wide(x: Tensor) -> Tensor:
    is_inexact = x.is_floating_point() or x.is_complex()
    return x.detach().to(torch.promote_types(x.dtype, torch.float64) if is_inexact else x.dtype)


def _dot(gradient: Tensor, direction: Tensor) -> float:
    return (_wide(gradient).conj() * direction).real.sum().item()
