"""Refusing a call as the loop does: the op is tried on one slice, and raises its own error."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._torch import layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.authoring.arguments import map_tensors, operands_of
from batchrules.core.registry import Function
from batchrules.core.results import map_batched, map_instances
from batchrules.core.signature import signature


class Spec(NamedTuple):
    """A slice without its values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def rehearse(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Raise what ``op`` raises for one slice of these shapes and dtypes.

    Zeros stand in for each ``Batched``, and an ordinary tensor is passed detached. Returns the
    ``shape``, ``dtype`` and ``device`` of each result. Shapes that have passed are not tried again.
    """
    operands = operands_of(args, kwargs)
    specs, named = map_batched(_spec, (args, kwargs))
    is_cacheable = (
        isinstance(op, OpOverload)
        and not any(isinstance(arg, (list, Tensor)) for arg in (*specs, *named.values()))
        and all(layers.has_values(first.value) for first in operands[:1])
    )
    return (_on_zeros_once if is_cacheable else _on_zeros)(op, *specs, **named)


def refuse(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    """``rehearse`` a call that looks wrong. If it passes after all, return ``NotImplemented``."""
    rehearse(op, *args, **kwargs)
    return NotImplemented


def _spec(like: Any) -> Spec:
    return Spec(like.shape, like.dtype, like.device)


def _on_zeros(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    def stand_in(item: Spec | Tensor) -> Tensor:
        if isinstance(item, Tensor):
            return item.detach()
        options: dict[str, Any] = {"dtype": item.dtype, "device": item.device}
        if item is not args[0] or not isinstance(op, OpOverload):
            # Dense, since index_reduce fails on a broadcast bfloat16 source.
            return torch.zeros(item.shape, **options)
        # The first operand may be a large table, of which the op touches little.
        if signature(op).written:
            return torch.empty(item.shape, **options)
        return torch.zeros((), **options).expand(item.shape)

    zeros, zero_kwargs = map_instances((Spec, Tensor), stand_in, (args, kwargs))
    return map_tensors(_spec, op(*zeros, **zero_kwargs))


_on_zeros_once = functools.lru_cache(maxsize=1024, typed=True)(_on_zeros)
