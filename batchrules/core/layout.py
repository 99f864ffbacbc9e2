"""Giving a result the layout that eager's has, on which a later ``view`` may depend."""

import itertools
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import dispatcher, layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.batched import Batched
from batchrules.core.results import map_batched

# These give their result the strides of their first operand, with its gaps.
_KEEP_STRIDES = ("aten::copy", "aten::select_scatter", "aten::slice_scatter")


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


def without_gaps(results: Any) -> Any:
    """A rule's results, each copied if the dim of some vmap lies between two of its own in memory.

    Elementwise ops order their result's dims by their operands' strides, a batch's among them.
    PyTorch's loop leaves no such gap, so a rule of ours that stands in for it must not.
    """
    return map_batched(_dense, results)


def _dense(result: Batched) -> Batched:
    if not _has_gaps(result):
        return result
    keys = layers.keys_below(keep_autocast=False)
    return layers.run_below(keys, lambda: Batched(laid_out_like(result, result.move())), (), {})


def has_dense_results(op: OpOverload) -> bool:
    """A view must remain one, and autograd promises no layout for a gradient."""
    is_view = any(result.alias_info is not None for result in dispatcher.schema(op).returns)
    is_exempt = is_view or "backward" in op.name() or op.name() in _KEEP_STRIDES
    return op.namespace == "aten" and not is_exempt


def _has_gaps(result: Batched) -> bool:
    value = result.value
    if result.dim is None or result.ndim < 2 or type(value) is not Tensor:
        return False
    if value.layout != torch.strided:
        return False
    sizes, strides = value.shape, value.stride()
    if not all(isinstance(number, int) for number in (*sizes, *strides)):
        return False
    if result.dim == 0 and value.is_contiguous():
        return False
    dims = (dim for dim, size in enumerate(sizes) if size > 1 and dim != result.dim)
    steps = sorted((strides[dim], sizes[dim]) for dim in dims if strides[dim])
    return any(inner * size != outer for (inner, size), (outer, _) in itertools.pairwise(steps))
