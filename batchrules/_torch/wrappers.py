"""Looking under the transforms' wrappers, and stepping out from under their layers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
_F: Any = torch._C._functorch

_is_wrapped = _F.is_functorch_wrapped_tensor
_inside = _F.get_unwrapped
level_of = _F.maybe_get_level
is_batched_on_top = _F.is_batchedtensor
_DIFFERENTIATING = (_F.TransformType.Grad, _F.TransformType.Jvp)


def depth() -> int:
    """How many transforms are active. The innermost has this level."""
    return _F.maybe_current_level() or 0


def is_batched_at(tensor: Tensor, level: int) -> bool:
    while (found := level_of(tensor)) != level:
        if found < level and found != -2:  # -2 marks the wrapper of a grad that has returned.
            return False
        tensor = _inside(tensor)
    return is_batched_on_top(tensor)


def innermost(tensor: Tensor) -> Tensor:
    while _is_wrapped(tensor):
        tensor = _inside(tensor)
    return tensor


def up_to_date(tensor: Tensor) -> Tensor:
    """Under ``functionalize`` a copy, which applies the writes that are still owed."""
    inner = tensor
    while _is_wrapped(inner):
        if _F.is_functionaltensor(inner):
            return tensor.detach().clone()
        inner = _inside(inner)
    return tensor


def memory_of(tensor: Tensor) -> int:
    """A number that all aliases of a tensor share, for as long as one of them lives."""
    plain = innermost(tensor)
    return _C._storage_id(plain) if _C._has_storage(plain) else id(plain)


def count_aliases(tensor: Tensor) -> int:
    """How many plain tensors hold this one's memory, itself included."""
    return _C._storage_Use_Count(memory_of(tensor))


def version(tensor: Tensor) -> int:
    """How often the memory was written, as far as PyTorch counts."""
    plain = innermost(tensor)
    return 0 if plain.is_inference() else plain._version


def under(tensor: Tensor, level: int) -> Tensor:
    """The tensor without the wrappers of the transforms inside ``level``."""
    while (found := level_of(tensor)) > level or found == -2:
        tensor = _inside(tensor)
    return tensor


def batch_first(tensor: Tensor, level: int, size: int) -> Tensor:
    """All slices of the vmap at ``level``, along dim 0. Call it from outside that vmap."""
    return _F._remove_batch_dim(under(tensor, level), level, size, 0)


def under_batching(tensor: Tensor) -> Tensor:
    """The first thing under the batch wrappers, which hide what autograd knows."""
    while is_batched_on_top(tensor):
        tensor = _inside(tensor)
    return tensor


def down_to_batching(tensor: Tensor) -> Tensor:
    """The outermost batch wrapper, or the plain tensor."""
    while _is_wrapped(tensor) and not is_batched_on_top(tensor):
        tensor = _inside(tensor)
    return tensor


def _take_apart(tensor: Tensor) -> tuple[Tensor, dict[int, int]]:
    """The plain tensor, and the batch dim of each vmap, innermost first."""
    dims = {}
    while _is_wrapped(tensor):
        if is_batched_on_top(tensor):
            dims[level_of(tensor)] = _F.maybe_get_bdim(tensor)
        tensor = _inside(tensor)
    return tensor, dims


def by_level(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """A plain view with a leading dim for each vmap that batches the tensor, and their levels."""
    plain, dims = _take_apart(tensor)
    if list(dims.values()) in ([], [0]):
        return plain, list(dims)
    owners: list[int | None] = [None] * (plain.dim() - len(dims))
    for level, dim in dims.items():
        owners.insert(dim, level)
    levels = sorted(dims)
    with _C._DisableFuncTorch():
        return plain.movedim([*map(owners.index, levels)], [*range(len(levels))]), levels


def writable(tensor: Tensor) -> Tensor:
    """An alias that ``grad`` and ``jvp`` allow writes to, and do not track."""
    return _wrapped(*_take_apart(tensor))


def data_of(tensor: Tensor) -> Tensor:
    """``tensor.data``, which vmap refuses. Unlike ``detach``, it hides writes from autograd."""
    plain, dims = _take_apart(tensor)
    if not dims:
        return tensor.data
    with unseen():
        plain = plain.data
    return _wrapped(plain, dims)


def _wrapped(result: Tensor, dims: dict[int, int]) -> Tensor:
    for layer in _F.get_interpreter_stack() or ():
        if layer.key() in _DIFFERENTIATING:
            result = _F._wrap_for_grad(result, layer.level())
        elif layer.level() in dims:
            result = _F._add_batch_dim(result, dims[layer.level()], layer.level())
    return result


@contextlib.contextmanager
def beneath(level: int) -> Iterator[None]:
    """Take the layers from ``level`` up off the stack for a moment."""
    lifted = [_F.pop_dynamic_layer_stack() for _ in range(level, depth() + 1)]
    try:
        yield
    finally:
        for layer in reversed(lifted):
            _F.push_dynamic_layer_stack(layer)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """The context to work on plain tensors in, hidden from transforms and function modes."""
    with _C.DisableTorchFunction(), beneath(1):
        yield


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return _C.DisableTorchFunction()
