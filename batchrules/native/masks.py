"""Moving the elements of rows by a mask. These are no ops, and take what ``serves`` accepts.

Leading dims broadcast, and strides are free.
"""

from __future__ import annotations

import torch
from torch import Tensor

from batchrules.native import library
from batchrules.native.op import serves_directly

_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


def serves(mask: Tensor, *tensors: Tensor) -> bool:
    is_plain = serves_directly(mask, dtypes=[torch.bool])
    return is_plain and (not tensors or serves_directly(*tensors, dtypes=_DTYPES))


def pack(out: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    """Fill each row of ``out`` with the elements that the mask chooses, and then with zeros."""
    _check(out, x, mask)
    if out.numel() and x.numel():
        library.call("packed", out, *_aligned(out, x, mask))
        return out
    return out.zero_()


def unpack(out: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Fill each row of ``out`` as ``masked_scatter`` does, for as long as the source lasts."""
    _check(out, x, mask, source)
    if out.size(-1) != x.size(-1):
        raise RuntimeError(f"expected rows of one length, but got {out.shape} and {x.shape}")
    if out.numel() and source.numel():
        library.call("unpacked", out, *_aligned(out, x, mask, source))
        return out
    return out.copy_(x)


def _aligned(out: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.expand(*out.shape[:-1], -1) for tensor in tensors]


def _check(out: Tensor, x: Tensor, mask: Tensor, *more: Tensor) -> None:
    dtypes = {tensor.dtype for tensor in (out, x, *more)}
    if dtypes - {out.dtype} or out.dtype not in _DTYPES or mask.dtype != torch.bool:
        raise RuntimeError(f"expected a bool mask and one of {_DTYPES}, but got {dtypes}")
    if x.size(-1) != mask.size(-1):
        raise RuntimeError(f"expected rows of one length, but got {x.shape} and {mask.shape}")
