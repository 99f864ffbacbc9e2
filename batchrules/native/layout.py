"""Contiguous copies. No ops: they take what ``serves_directly`` accepts."""

from __future__ import annotations

import math

from torch import Tensor

from batchrules.core.modes import coalesced
from batchrules.native import library

# Kept in step with ``cpp/layout.cpp``.
LARGEST_BLOCK = 1024


def merged(x: Tensor) -> Tensor:
    """A view with the fewest dims that has the same elements in the same order."""
    modes = coalesced(zip(x.shape, x.stride(), strict=True))
    return x.as_strided([size for size, _ in modes], [stride for _, stride in modes])


def by_transposing(x: Tensor) -> Tensor:
    """For an ``x`` whose last dim but one is dense."""
    columns, out = x.mT, x.new_empty(x.shape)
    if out.numel():
        library.call("transposed", out, columns)
    return out


def by_blocks(x: Tensor) -> Tensor:
    """For an ``x`` whose last dims are short."""
    out = x.new_empty(x.shape)
    if out.numel():
        ndim = sum(math.prod(x.shape[dim:]) <= LARGEST_BLOCK for dim in range(x.dim()))
        library.call("gathered", out[None], x[None], ndim)
    return out
