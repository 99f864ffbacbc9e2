"""Elementwise kernels. They are no ops, and take what ``serves_directly`` accepts."""

from __future__ import annotations

from torch import Tensor

from batchrules.native import library

_OPERANDS = {"exp": 1, "tanh": 1, "mish": 1, "mish_backward": 2}


def computed(name: str, *tensors: Tensor, in_place: bool = False) -> Tensor:
    """The ATen op of that name, with a contiguous result, or over a contiguous first operand."""
    kinds = {(tensor.shape, tensor.dtype) for tensor in tensors}
    if len(tensors) != _OPERANDS[name] or len(kinds) != 1:
        raise RuntimeError(f"{name} expects {_OPERANDS[name]} tensors of one size and dtype")
    first = tensors[0]
    out = first.contiguous() if in_place else first.new_empty(first.shape)
    if out.numel():
        library.call(name, *(tensor.contiguous().view(-1) for tensor in (out, *tensors)))
    return out


def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each element's term of the gradients of ``x`` and of the weight, which broadcasts to it."""
    kinds = {(tensor.dim(), tensor.dtype) for tensor in (grad, x, weight)}
    if len(kinds) != 1 or not x.dim() or grad.shape != x.shape:
        raise RuntimeError("prelu_backward expects tensors of one rank and dtype, two of one size")
    weight.expand_as(x)  # It raises unless that fits.
    results = x.new_empty(x.shape), x.new_empty(x.shape)
    if x.numel():
        # The last dims, as far as they share a weight, make one row.
        first = max((dim + 1 for dim, size in enumerate(weight.shape) if size > 1), default=1)
        tensors = *results, grad.contiguous(), x.contiguous(), weight
        *dense, slopes = (tensor.flatten(min(first, x.dim() - 1)) for tensor in tensors)
        library.call("prelu_backward", *dense, slopes.expand_as(dense[0]))
    return results
