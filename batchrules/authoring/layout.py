"""Giving a result the layout that eager's has, on which a later ``view`` may depend."""

import itertools

import torch
from torch import Tensor

from batchrules.core.batched import Batched


def laid_out_like(model: Tensor | Batched, result: Tensor) -> Tensor:
    """``result``, dense, and with its dims in memory in the order of ``model``'s.

    It is copied only if need be. For a ``Batched`` model, ``result`` has the batch first.
    """
    is_batch = isinstance(model, Batched)
    strides = model.move().stride()[1:] if isinstance(model, Batched) else model.stride()
    steps = zip(strides, model.shape, strict=True)
    if not all(isinstance(stride, int) and (stride or size == 1) for stride, size in steps):
        return result.contiguous()
    by_stride = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    order = [0] * is_batch + [dim + is_batch for dim in by_stride]
    if order == sorted(order):
        return result.contiguous()
    back = sorted(range(len(order)), key=order.__getitem__)
    return result.permute(order).contiguous().permute(back)


def without_gaps(result: Batched) -> Batched:
    """The same slices, copied if the dim of some vmap lies between two of theirs in memory.

    Elementwise ops order their result's dims by their operands' strides, a batch's among them.
    """
    if result.dim is None or result.ndim < 2 or result.value.layout != torch.strided:
        return result
    sizes, strides = result.value.shape, result.value.stride()
    if not all(isinstance(number, int) for number in (*sizes, *strides)):
        return result
    dims = (dim for dim, size in enumerate(sizes) if size > 1 and dim != result.dim)
    steps = sorted((strides[dim], sizes[dim]) for dim in dims if strides[dim])
    if all(inner * size == outer for (inner, size), (outer, _) in itertools.pairwise(steps)):
        return result
    return Batched(laid_out_like(result, result.move()))
