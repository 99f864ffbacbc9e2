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
