"""PyTorch's formulas for the collectives serve plain autograd, but raise under ``torch.func``.

A collective that sums or moves data is linear, and its transpose is another collective.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, OpOverload, ask, forward_mode_enabled
from batchrules.rules.collectives.names import functional

family = Family("collectives")

_OPS: Any = torch.ops._c10d_functional


@dataclass(frozen=True)
class _Collective:
    op: Callable[..., Any]
    options: tuple[Any, ...]
    coalesced: bool

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        dense = [tensor.contiguous() for tensor in tensors]
        if self.coalesced:
            return tuple(map(_OPS.wait_tensor, self.op(dense, *self.options)))
        return (_OPS.wait_tensor(self.op(*dense, *self.options)),)

    def transpose(self) -> _Collective:
        name, options = self.op.__name__.partition(".")[0].removesuffix("_coalesced"), self.options
        if name == "all_to_all_single":
            options = (options[1], options[0], *options[2:])
        elif name == "all_gather_into_tensor":
            name, options = "reduce_scatter_tensor", ("sum", *options)
        elif name == "reduce_scatter_tensor":
            name, options = "all_gather_into_tensor", options[1:]
        op = getattr(_OPS, f"{name}_coalesced" if self.coalesced else name).default
        return _Collective(op, options, self.coalesced)

    def require_linear(self) -> None:
        name = self.op.__name__
        linear = ("sum", "avg") if name.startswith("all_reduce") else ("sum",)
        if "reduce" in name and self.options[0] not in linear:
            raise RuntimeError(f"{name} has no derivative for the reduction {self.options[0]!r}")


class _Communicate(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(collective: _Collective, *tensors: Tensor) -> tuple[Tensor, ...]:
        return collective(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.collective = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.collective.require_linear()
        return None, *ctx.collective.transpose()(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        ctx.collective.require_linear()
        with forward_mode_enabled():
            return ctx.collective(tangents[1:])


@family.rewrite(
    *functional("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"),
    *functional("all_reduce_coalesced", "all_gather_into_tensor_coalesced"),
    *functional("reduce_scatter_tensor_coalesced", "all_to_all_single"),
    with_op=True,
)
def differentiable(op: OpOverload, operands: Tensor | list[Tensor], *options: Any) -> Any:
    is_coalesced = isinstance(operands, list)
    tensors = operands if isinstance(operands, list) else [operands]
    if not (ask.derivative_order() or ask.derivative_order(*tensors)):
        return NotImplemented
    if not torch.is_grad_enabled():  # ``apply`` would let the outer levels record all the same.
        tensors = [tensor.clone() for tensor in tensors]
    results = _Communicate.apply(_Collective(op, options, is_coalesced), *tensors)
    return list(results) if is_coalesced else results[0]


@family.rewrite(*functional("wait_tensor"), with_op=True)
def wait_unseen(op: OpOverload, x: Tensor) -> Tensor:
    """Waiting is the identity."""
    if not (ask.derivative_order() or ask.derivative_order(x)):
        return NotImplemented
    op(x.detach())
    return x


@family.rewrite("_c10d_functional::_wrap_tensor_autograd")
def wait_at_once(x: Tensor) -> Tensor:
    """The op makes a result wait on first use, by a subclass that a transform would hide."""
    return _OPS.wait_tensor(x)
