"""Elementwise kernels. They are no ops, and take what ``serves_directly`` accepts."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from batchrules.native import library

_OPERANDS = {"mish": 1, "mish_backward": 2}


def computed(name: Literal["mish", "mish_backward"], *tensors: Tensor) -> Tensor:
    """The ATen op of that name, with a contiguous result."""
    kinds = {(tensor.shape, tensor.dtype) for tensor in tensors}
    if len(tensors) != _OPERANDS[name] or len(kinds) != 1:
        raise RuntimeError(f"{name} expects {_OPERANDS[name]} tensors of one size and dtype")
    out = tensors[0].new_empty(tensors[0].shape)
    if out.numel():
        library.call(name, *(tensor.contiguous().view(-1) for tensor in (out, *tensors)))
    return out
