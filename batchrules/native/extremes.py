"""Where the least or greatest value is. It is no op, and takes what ``serves_directly`` accepts."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from batchrules.native import library

# A lane counts in 32 bits.
LONGEST = 2**31 - 1


def index(x: Tensor, dim: int, is_max: bool) -> Tensor:
    """``argmax`` or ``argmin`` along a ``dim`` that is counted from 0, and kept."""
    outer, size, inner = x.shape[:dim], x.size(dim), x.shape[dim + 1 :]
    if not 0 < size <= LONGEST:
        raise RuntimeError(f"expected 1 to {LONGEST} values to compare, but got {size}")
    found = x.new_empty(*outer, 1, *inner, dtype=torch.int64)
    if found.numel():
        values = x.contiguous().view(math.prod(outer), size, math.prod(inner))
        library.call("extreme_index", found, values, is_max)
    return found
