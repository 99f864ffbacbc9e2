"""Telling the read that ``x[i]`` makes of a 0-d ``i`` from all other reads of a tensor."""

from __future__ import annotations

import dis
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import dispatcher

_SUBSCRIPT = dis.opmap.get("BINARY_SUBSCR")


def is_subscript(caller: FrameType | None) -> bool:
    """Whether the Python frame that called into PyTorch is evaluating ``a[b]``.

    If ``a`` is a list, or the tensor is a slice's bound, ``__index__`` is that frame instead.
    """
    is_told_apart = vars(Tensor).get("__index__") is __index__
    return is_told_apart and bool(caller and caller.f_code.co_code[caller.f_lasti] == _SUBSCRIPT)


def __index__(self: Any) -> int:
    return torch._C.TensorBase.__index__(self)


dispatcher.hide_from_dynamo(__index__)


def tell_apart(is_wanted: bool) -> None:
    if is_wanted and "__index__" not in vars(Tensor):
        Tensor.__index__ = __index__  # type: ignore[method-assign]
    elif not is_wanted and vars(Tensor).get("__index__") is __index__:
        del Tensor.__index__
