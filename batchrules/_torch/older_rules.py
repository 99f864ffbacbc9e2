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


def is_lazy(x: Tensor, *_: Any, **__: Any) -> bool:
    """Whether a conjugation or a negation is pending, which the rules of ``VIEWS`` forget to say.

    Forward mode asserts that a view and its tangent agree on that.
    """
    return x.is_conj() or x.is_neg()


VIEWS = frozenset(
    f"aten::{name}"
    for name in (
        *("_reshape_alias", "as_strided", "chunk", "diagonal", "expand", "movedim.intlist"),
        *("permute", "reshape", "select.int", "slice.Tensor", "split.Tensor", "split.sizes"),
        *("split_with_sizes", "squeeze", "squeeze.dim", "squeeze.dims", "t"),
        *("tensor_split.indices", "tensor_split.sections", "transpose.int", "unbind.int"),
        *("unfold", "unsqueeze", "view", "imag", "real"),
    )
)

_LAID_OUT = ("clone", "contiguous", "to.device", "to.dtype", "to.dtype_layout", "to.other")

FAULTY: dict[str, Callable[..., bool]] = {
    "aten::_conj": lambda x: True,
    "aten::_new_zeros_with_same_feature_meta": lambda *_, **__: True,
    "aten::as_strided": _has_empty,
    "aten::cat": _has_empty,
    "aten::conj": Tensor.is_complex,
    "aten::mm": _has_sparse,
    "aten::mv": _has_sparse,
    "aten::squeeze.dim": _is_scalar,
    "aten::squeeze.dims": lambda x, dims: not (x.dim() and dims),
    "aten::sum.dim_IntList": lambda x, *_, **__: x.dim() == 0,
    "aten::unfold": _is_scalar,
    **{f"aten::{name}": _asks_for_channels_last for name in _LAID_OUT},
}
