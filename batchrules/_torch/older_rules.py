"""The older vmap's own rules that fail, each with a test for the calls that it fails on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _has_empty(*args: Any, **_: Any) -> bool:
    first = args[0] if isinstance(args[0], list) else args[:1]
    return not all(tensor.numel() for tensor in first)


def _is_scalar(x: Tensor, *_: Any) -> bool:
    return x.dim() == 0


def _asks_for_channels_last(*args: Any, **kwargs: Any) -> bool:
    formats = (torch.channels_last, torch.channels_last_3d)
    return any(last is wanted for last in (args[-1], *kwargs.values()) for wanted in formats)


def _has_sparse(a: Tensor, b: Tensor) -> bool:
    return not a.layout == b.layout == torch.strided


_LAID_OUT = ("clone", "contiguous", "to.device", "to.dtype", "to.dtype_layout", "to.other")

FAULTY: dict[str, Callable[..., bool]] = {
    "aten::_new_zeros_with_same_feature_meta": lambda *_, **__: True,
    "aten::as_strided": _has_empty,
    "aten::cat": _has_empty,
    "aten::mm": _has_sparse,
    "aten::mv": _has_sparse,
    "aten::squeeze.dim": _is_scalar,
    "aten::squeeze.dims": lambda x, dims: not (x.dim() and dims),
    "aten::unfold": _is_scalar,
    **{f"aten::{name}": _asks_for_channels_last for name in _LAID_OUT},
}
