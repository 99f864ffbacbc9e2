"""Indices that differ from slice to slice, and must stay within their own."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, OpOverload, ask, rehearse


def offset(index: Batched, size: int) -> Tensor:
    """Indices into a dim of ``size``, as int64 indices into that dim merged with the batch.

    The batch comes first. An index outside ``[0, size)`` becomes ``batch_size * size``, which
    is out of range for the merged dim too. No value is read, so this can be traced.
    """
    local = index.move()
    shifted = local + slice_numbers(index, local.dim()) * size
    return shifted.masked_fill_((local < 0) | (local >= size), index.batch_size * size)


def slice_numbers(like: Batched, ndim: int) -> Tensor:
    """0, 1, 2... along the first of ``ndim`` dims."""
    return torch.arange(like.batch_size, device=like.device).view(-1, *[1] * (ndim - 1))


def checked_index(
    index: Batched, size: int, op: OpOverload, /, *args: Any, wraps: bool = False, **kwargs: Any
) -> Batched:
    """Raise what ``op(*args)`` would for bad shapes, or for an ``index`` outside ``size``.

    The error is the loop's own, and comes before anything is written. Only the CPU reports a
    bad index, so no other device is read. If negative indices are legal (``wraps``), the
    index that is returned counts them from the start.
    """
    rehearse(op, *args, **kwargs)
    found = ask.extremes(index.value) if index.value.is_cpu else None
    if found and (found[1] >= size or found[0] < (-size if wraps else 0)):
        stray = filled(index, found[1] if found[1] >= size else found[0])
        rehearse(op, *(stray if arg is index else arg for arg in args), **kwargs)
    if not wraps or (found and found[0] >= 0):
        return index
    # Shifting the sign bit through gives all ones where the index is negative.
    from_start = (index.value >> (index.dtype.itemsize * 8 - 1)).mul_(-size).add_(index.value)
    return Batched(from_start, index.dim, index.batch_size)


def filled(like: Batched, value: float) -> Tensor:
    """One slice's shape, with the memory of one element."""
    return torch.full((), value, dtype=like.dtype, device=like.device).expand(like.shape)


def size_along(x: Batched, dim: int) -> int:
    """As in eager, a 0-d slice has a dim of size 1."""
    return (x.shape or (1,))[x.physical_dim(dim) - 1]


def flat(x: Batched) -> Tensor:
    """Each slice as a row. A shared operand is one row."""
    return x.move(ndim=1).flatten(1)


def flat_as(x: Batched, shape: torch.Size) -> Tensor:
    """Each slice broadcast to ``shape``, as a row. A shared operand is one row."""
    return flat(Batched(x.move(ndim=len(shape)).expand(-1, *shape)))


def numel(x: Batched) -> int:
    """Of one slice. ``torch.Size.numel`` would fix a traced size to its present value."""
    return math.prod(x.shape)


def common_length(lengths: Tensor | Batched, name: str, way_out: str) -> int:
    """The length that the data gives the result of ``name``, if all slices agree on it."""
    if not ask.has_values(lengths.value if isinstance(lengths, Batched) else lengths):
        raise RuntimeError(
            f"vmap: {name} needs one length for all slices, but it is unknown while tracing. To "
            f"batch it, {way_out}."
        )
    return ask.agreed(f"the length of {name}", lengths, way_out)
