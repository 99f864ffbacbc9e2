"""Letting an op refuse bad shapes and dtypes itself, when a rule computes it in other ops."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._torch import layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.batched import Batched
from batchrules.core.results import map_instances
from batchrules.core.signature import signature


class Spec(NamedTuple):
    """A slice without its values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def rehearse(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Raise what the loop would for slices of these shapes and dtypes, by trying ``op`` on zeros.

    Returns the ``Spec`` of a slice's result. A call that has passed is not tried again.
    """
    first = next(arg for arg in args if isinstance(arg, Batched))
    specs, named = [*map(_spec, args)], {name: _spec(arg) for name, arg in kwargs.items()}
    is_cacheable = layers.has_values(first.value) and not any(
        isinstance(arg, (list, Tensor)) for arg in (*specs, *named.values())
    )
    return (_on_zeros_once if is_cacheable else _on_zeros)(op, *specs, **named)


def _spec(arg: Any) -> Any:
    return Spec(arg.shape, arg.dtype, arg.device) if isinstance(arg, Batched) else arg


def _on_zeros(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    def stand_in(spec: Spec) -> Tensor:
        if spec is not args[0]:  # Dense, since index_reduce fails on a broadcast bfloat16 source.
            return torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)
        # The first operand may be a large table, of which the op touches little.
        if signature(op).written:
            return torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
        return filled(spec, 0)

    zeros, zero_kwargs = map_instances(Spec, stand_in, (args, kwargs))
    result = op(*zeros, **zero_kwargs)
    return map_instances(Tensor, lambda t: Spec(t.shape, t.dtype, t.device), result)


_on_zeros_once = functools.lru_cache(maxsize=1024, typed=True)(_on_zeros)


def filled(like: Batched | Spec, value: float) -> Tensor:
    """One slice's shape, with the memory of one element."""
    return torch.full((), value, dtype=like.dtype, device=like.device).expand(like.shape)
