"""Softmax of short rows. These are no ops, and take what ``serves_directly`` accepts."""

from __future__ import annotations

from torch import Tensor

from batchrules.native import library


def fits(x: Tensor) -> bool:
    """Whether its rows are shorter than a vector."""
    return x.dim() > 0 and 0 < x.size(-1) * x.element_size() < 4 * library.lanes()


def forward(x: Tensor, is_log: bool) -> Tensor:
    """Along the last dim."""
    return _computed("softmax", is_log, x)


def backward(grad: Tensor, result: Tensor, is_log: bool) -> Tensor:
    if (grad.shape, grad.dtype) != (result.shape, result.dtype):
        raise RuntimeError("softmax_backward expects tensors of one size and dtype")
    return _computed("softmax_backward", is_log, grad, result)


def _computed(name: str, is_log: bool, x: Tensor, *more: Tensor) -> Tensor:
    if not fits(x):
        raise RuntimeError(f"{name} expects rows shorter than a vector, but got {list(x.shape)}")
    out = x.new_empty(x.shape)
    if out.numel():
        rows = (tensor.contiguous().view(-1, x.size(-1)) for tensor in (out, x, *more))
        library.call(name, *rows, is_log)
    return out
