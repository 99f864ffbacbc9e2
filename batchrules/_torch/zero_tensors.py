"""The tensors that stand for zeros and have no memory, as the tangent of a constant does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import layers

_C: Any = torch._C

KEY = "ZeroTensor"
_WRAPPED = layers.keyset("Functionalize", "Python", "FuncTorchBatched", "Batched").raw_repr()

new: Callable[..., Tensor] = torch._efficientzerotensor
is_zero: Callable[[Tensor], bool] = torch._is_zerotensor
# Many times faster than ``torch.broadcast_shapes``.
common_shape: Callable[[Sequence[int], Sequence[int]], torch.Size] = _C._infer_size


def is_plain(x: Tensor) -> bool:
    """Whether it is a dense tensor with sizes that are numbers, and wraps no other."""
    is_dense = x.layout == torch.strided and not x.is_nested
    return is_dense and not _C._dispatch_keys(x).raw_repr() & _WRAPPED
