"""Making a fused backward kernel differentiable."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from batchrules._torch.backwards import gradients
from batchrules._torch.dispatcher import OpOverload
from batchrules.authoring import ask, only
from batchrules.core.registry import Function

MAY_BE_DIFFERENTIATED = only.under("Grad") | only.forward_mode | only.plain_autograd


def differentiable_backward(formula: Function, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The rewrite behind ``Family.backward_formula``."""
    values = (*args, *kwargs.values())
    tensors = [x for x in values if isinstance(x, Tensor)]
    if ask.backward_is_differentiated(args[1], *tensors):
        return formula(*args, **kwargs)
    is_recorded = ask.plain_autograd_records(*tensors)
    if not is_recorded:
        return NotImplemented
    if not ask.allows_reverse_only_function():
        return formula(*args, **kwargs)
    fused, unfused = (functools.partial(_call, f, list(kwargs)) for f in (op, formula))
    return _FusedUntilDifferentiated.apply(fused, unfused, *values)


def _call(function: Function, keywords: list[str], *values: Any) -> Any:
    """Call ``function`` with the last of ``values`` under these ``keywords``."""
    count = len(values) - len(keywords)
    return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))


class _FusedUntilDifferentiated(torch.autograd.Function):
    """Plain autograd records every call on a parameter, and seldom comes back to it. So the
    kernel computes the value, and the formula runs only if ``backward()`` does."""

    generate_vmap_rule = True

    @staticmethod
    def forward(fused: Function, unfused: Function, *values: Any) -> Any:
        return fused(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.unfused, *values = inputs
        ctx.constants = [None if isinstance(x, Tensor) else x for x in values]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in values))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        saved = zip(ctx.saved_tensors, ctx.constants, strict=True)
        values = [constant if tensor is None else tensor for tensor, constant in saved]
        given = {place: x for place, x in enumerate(cotangents) if x is not None}

        def computed(*values: Any) -> dict[int, Tensor]:
            results = ctx.unfused(*values)
            return {place: results[place] if cotangents[1:] else results for place in given}

        return None, None, *gradients(computed, values, given, ctx.needs_input_grad[2:])
