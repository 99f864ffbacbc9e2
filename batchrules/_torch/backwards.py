"""Taking gradients inside a backward, and giving a call another backward under one ``grad``.

``torch.autograd.Function`` does the latter too, but it builds a class and walks pytrees for every
transform on every call, which takes most of a millisecond under ``vmap(grad(f))``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function

from batchrules._torch import layers

_F: Any = torch._C._functorch

# From the inputs to the result, followed by the residuals that the backward needs.
Forward = Callable[..., tuple[Tensor, ...]]
# From which gradients are wanted, the cotangent, the residuals and the inputs, to the gradients.
Backward = Callable[..., tuple[Tensor | None, ...]]


def gradients(
    function: Callable[..., Any], inputs: Sequence[Any], cotangent: Any, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradient of each wanted input, and None for the rest, in differentiable ops."""
    # The view sheds the wrapper of a finished transform; vjp fails on one within another.
    chosen = {i: x.view_as(x) for i, x in enumerate(inputs) if wanted[i]}

    def of_chosen(chosen: dict[int, Tensor]) -> Any:
        return function(*(chosen.get(i, x) for i, x in enumerate(inputs)))

    if not chosen:
        return (None,) * len(inputs)
    # A fused kernel computes in the dtype that it is given.
    with torch.autocast(next(iter(chosen.values())).device.type, enabled=False):
        (found,) = torch.func.vjp(of_chosen, chosen)[1](cotangent)
    return tuple(found.get(i) for i in range(len(inputs)))


def with_backward(forward: Forward, backward: Backward, *inputs: Tensor) -> Tensor:
    """``forward``'s result, which the innermost transform, a ``grad``, takes back by ``backward``.

    Outer transforms and plain autograd differentiate ``forward`` itself.
    """
    if not torch.is_grad_enabled():
        return forward(*inputs)[0]
    with enable_single_level_autograd_function():
        return _WithBackward.apply(forward, backward, *inputs)  # type: ignore[attr-defined]


class _WithBackward(torch.autograd.function._SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Backward, *inputs: Tensor) -> Tensor:
        level = layers.current_level()
        unwrapped = [_F._unwrap_for_grad(tensor, level) for tensor in inputs]
        with torch.enable_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(True):
            outputs = layers.one_level_down(forward, *unwrapped)
        wrapped = {id(output): _F._wrap_for_grad(output, level) for output in outputs}
        result, *residuals = (wrapped[id(output)] for output in outputs)
        ctx.pull_back = backward
        ctx.save_for_backward(*residuals, *inputs)
        return result

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        wanted = ctx.needs_input_grad[2:]
        return None, None, *ctx.pull_back(wanted, *cotangents, *ctx.saved_tensors)
