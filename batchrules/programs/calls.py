"""What a call that a function mode sees will do to its operands."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import wrappers
from batchrules._torch.dispatcher import OpOverload, OpOverloadPacket
from batchrules.core.signature import signature

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITING_DUNDERS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
# These change what a tensor object is, and leave its memory alone.
_RESHAPING = {
    *("as_strided_", "detach_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_"),
    *("swapdims_", "t_", "transpose_", "unsqueeze_", "data.__set__"),
}
_RANDOM_FILLS = {
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_"),
    *("uniform_", "kaiming_uniform_", "dropout_", "alpha_dropout_", "feature_dropout_"),
}
_DESCRIBING = {
    *("dim", "size", "numel", "stride", "is_floating_point", "is_complex", "is_contiguous"),
    *("__len__", "__hash__", "ndimension", "element_size", "_set_grad_enabled", "share_memory_"),
    *(f"{name}.__get__" for name in ("shape", "dtype", "device", "ndim", "layout", "is_cuda")),
    *(f"{name}.__get__" for name in ("is_nested", "is_sparse", "is_meta", "is_cpu", "grad")),
}


def name_of(func: Function) -> str:
    """Such as "add_", or "shape.__get__" for a property."""
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        owner: Any = func.__self__  # type: ignore[attr-defined]
        return f"{getattr(owner, 'fget', owner).__name__}.{name}"
    return name.partition(".")[0]


def only_describes(func: Function) -> bool:
    """Whether the call neither reads the elements nor gives access to them."""
    return name_of(func) in _DESCRIBING


def reshapes_in_place(func: Function) -> bool:
    return name_of(func) in _RESHAPING


def sets_own_data(func: Function, args: Args) -> bool:
    """As ``x.data += 1`` and a needless ``module.to`` end. The transforms refuse even that."""
    if name_of(func) != "data.__set__" or not isinstance(args[1], Tensor):
        return False
    with wrappers.without_function_modes():
        old, new = (
            (wrappers.memory_of(x), x.shape, x.stride(), x.storage_offset(), x.dtype) for x in args
        )
    return old == new


def fills_at_random(func: Function, kwargs: Kwargs) -> bool:
    name = name_of(func)
    return name in _RANDOM_FILLS or ("dropout" in name and kwargs.get("training", False))


def may_write(func: Function) -> bool:
    """Besides through ``out=`` and ``inplace=True``."""
    name = name_of(func)
    if isinstance(func, OpOverload | OpOverloadPacket):
        return any(signature(op).written for op in _overloads(func))
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in _WRITING_DUNDERS or func in _RENORMING


_RENORMING = (torch.nn.functional.embedding, torch.nn.functional.embedding_bag)


def targets(func: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that the call writes to."""
    if kwargs.get("out") is not None:
        return list(tensors_in([kwargs["out"]]))
    if func in _RENORMING:
        given = inspect.signature(func).bind(*args, **kwargs).arguments
        return [] if given.get("max_norm") is None else [given["weight"]]
    if isinstance(func, OpOverload | OpOverloadPacket):
        written = {
            (s, sig.names[s]) for sig in map(signature, _overloads(func)) for s in sig.written
        }
        positional = dict(enumerate(args))
        return list(tensors_in([positional.get(at, kwargs.get(name)) for at, name in written]))
    return list(tensors_in([*args, *kwargs.values()][:1]))


def tensors_in(items: Args) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from tensors_in(item)


def operands(args: Args, kwargs: Kwargs) -> Iterator[Tensor]:
    return tensors_in((*args, *kwargs.values()))


def replaced(change: Callable[[Tensor], Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments with each tensor changed. What holds no changed tensor stays as it is."""
    return _visit(change, args), {name: _visit(change, value) for name, value in kwargs.items()}


def _visit(change: Callable[[Tensor], Any], item: Any) -> Any:
    if isinstance(item, Tensor):
        return change(item)
    if not isinstance(item, list | tuple):
        return item
    items = [_visit(change, inner) for inner in item]
    if all(new is old for new, old in zip(items, item, strict=True)):
        return item
    return items if isinstance(item, list) else tuple(items)


def _overloads(func: Any) -> list[OpOverload]:
    if isinstance(func, OpOverload):
        return [func]
    return [getattr(func, name) for name in func.overloads()]
