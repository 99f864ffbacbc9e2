"""Giving a call a forward-mode derivative under one ``jvp``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import layers

_F: Any = torch._C._functorch

# From the inputs and then their tangents, to the result's tangent. None stands for zero.
Tangent = Callable[..., Tensor | None]

# The one level of forward mode that autograd has.
_DUAL_LEVEL = 0


def with_tangent(forward: Callable[..., Tensor], tangent: Tangent, *inputs: Tensor) -> Tensor:
    """``forward(*inputs)``, which the innermost transform, a ``jvp``, pushes on by ``tangent``.

    That must be the only ``jvp``. Other transforms and plain autograd see both functions as
    ordinary code.
    """
    level = layers.current_level()
    duals = [torch._unpack_dual(tensor, _DUAL_LEVEL) for tensor in inputs]
    primals = [_F._unwrap_for_grad(primal, level) for primal, _ in duals]
    # Autograd lets a tangent have another dtype than its value, as after ``lu`` under autocast.
    tangents = [None if t is None else _F._unwrap_for_grad(t.to(x.dtype), level) for x, t in duals]
    with torch.autograd.forward_ad._set_fwd_grad_enabled(False):
        result = layers.one_level_down(forward, *primals)
        pushed = layers.one_level_down(tangent, *primals, *tangents)
    result = _F._wrap_for_grad(result, level)
    if pushed is None:
        return result
    return torch._make_dual(result, _F._wrap_for_grad(pushed, level), _DUAL_LEVEL)
