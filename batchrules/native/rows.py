"""Scattering whole rows. It is no op, and takes what ``serves_directly`` accepts."""

from __future__ import annotations

import torch
from torch import Tensor

from batchrules.native import library
from batchrules.native.op import dense_rows

# Kept in step with ``cpp/rows.cpp``.
REDUCTIONS = ("sum", "amax", "amin")


def scattered(x: Tensor, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    """``scatter_reduce`` along dim -2, with one index for each row of ``source``.

    The caller checks the indices. The kernel skips those that are out of range.
    """
    fit = source.shape == (*x.shape[:-2], index.size(-1), x.size(-1)) and x.dim() > 1
    if not fit or (source.dtype, index.dtype, index.is_cpu) != (x.dtype, torch.int64, True):
        raise RuntimeError(f"cannot scatter rows of {list(source.shape)} into {list(x.shape)}")
    numbers = index.expand(source.shape[:-1])
    out = x.clone(memory_format=torch.contiguous_format)
    if out.numel() and source.numel():
        options = REDUCTIONS.index(reduce), include_self
        library.call("scatter_rows", out, numbers, dense_rows(source), *options)
    return out
