"""``narrow`` at a start that is a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, ask, aten, map_tensors, peel

family = Family("narrow")

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_ASSIGNMENTS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS.split())}


@family.rewrite(aten.narrow.Tensor)
def narrow(x: Tensor, dim: int, start: Tensor, length: int) -> Any:
    """No strides describe windows at different starts, so at a batched start this is a copy."""
    if not ask.under_vmap():
        return NotImplemented
    if start.dim() or start.dtype == torch.bool or start.is_floating_point() or start.is_complex():
        raise RuntimeError("start must be an 0-dim integral Tensor.")
    if not ask.batch_levels(start):
        return x.narrow(dim, int(start), length)
    x.narrow(dim, 0, length)  # Refuses a wrong dim or length as the loop does.
    start = start.long().unsqueeze(0)
    first = torch.where(start < 0, start + x.size(dim), start)
    if ask.has_values(start):
        misfits = torch.where((first < 0) | (first > x.size(dim) - length), start, 0)
        x.narrow(dim, next(filter(None, ask.all_values(misfits)), 0), length)
    index = first.to(x.device) + torch.arange(length, device=x.device)
    copy = x.index_select(dim, index)
    if not ask.has_values(copy):  # A tracer cannot follow the subclass.
        return copy
    return _Window.of(copy, lambda: x.index_copy_(dim, index, copy))


class _Window(Tensor):
    """A copy that passes writes on to its source, as in ``cache.narrow(0, i, 1).copy_(new)``."""

    write_back: Callable[[], object]

    @classmethod
    def of(cls, tensor: Tensor, write_back: Callable[[], object]) -> _Window:
        window = tensor.as_subclass(cls)
        window.write_back = write_back
        return window

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}

        def call() -> Any:
            result = func(*args, **kwargs)
            if not args or not isinstance(window := args[0], cls):
                return result
            if kwargs.get("inplace") or _is_in_place(func):
                window.write_back()
                return result

            def follow_views(x: Tensor) -> Tensor:
                is_view = x is not window and _share_memory(x, window)
                return cls.of(x, window.write_back) if is_view else x

            return map_tensors(follow_views, result)

        # Within the base class's handler, instances count as plain tensors.
        return Tensor.__torch_function__(call, ())


def _share_memory(a: Tensor, b: Tensor) -> bool:
    (*_, plain_a), (*_, plain_b) = peel(a), peel(b)
    is_dense = plain_a.layout == torch.strided
    return is_dense and plain_a.untyped_storage() is plain_b.untyped_storage()


def _is_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "").split(".")[0]
    return name in _ASSIGNMENTS if name.endswith("__") else name.endswith("_")
