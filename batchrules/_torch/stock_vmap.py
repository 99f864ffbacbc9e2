"""The steps of ``torch.func.vmap``, one by one, with its checks and its messages."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import vmap as _vmap
from torch.utils import _pytree as pytree

_C: Any = torch._C
_SCOPE = "batchrules.scope"


class Inputs(NamedTuple):
    size: int
    dims: list[int | None]
    leaves: list[Any]
    spec: pytree.TreeSpec


def flatten(func: Callable[..., Any], in_dims: Any, out_dims: Any, args: Any) -> Inputs:
    _vmap.lazy_load_decompositions()
    _vmap._check_out_dims_is_int_or_int_pytree(out_dims, func)
    return Inputs(*_vmap._process_batched_inputs(in_dims, args, func))


def run(func: Callable[..., Any], inputs: Inputs, out_dims: Any, randomness: str) -> Any:
    return _vmap._flat_vmap(func, *inputs, out_dims, randomness)


def dims_of_outputs(out_dims: Any, spec: pytree.TreeSpec) -> Sequence[int | None]:
    if spec.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        return out_dims
    dims = pytree._broadcast_to_and_flatten(out_dims, spec)
    if dims is None:
        raise ValueError(f"vmap: out_dims {out_dims} does not fit the structure of the outputs")
    return dims


def scope() -> Any:
    """What ``set_scope`` was last given in this thread. Autograd's threads inherit it."""
    return _C._get_obj_in_tls(_SCOPE) if _C._is_key_in_tls(_SCOPE) else None


def set_scope(value: object) -> None:
    if value is None:
        _C._remove_obj_from_tls(_SCOPE)
    else:
        _C._stash_obj_in_tls(_SCOPE, value)


def allow_requires_grad(is_allowed: bool) -> bool:
    """Set whether this thread may call ``requires_grad_`` under a transform; return how it was."""
    before = _C._functorch.get_inplace_requires_grad_allowed()
    _C._functorch.set_inplace_requires_grad_allowed(is_allowed)
    return before


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack


@contextlib.contextmanager
def function_modes_hidden(kind: type) -> Iterator[None]:
    modes = [pop_function_mode() for _ in function_modes()][::-1]
    for mode in (others := [mode for mode in modes if not isinstance(mode, kind)]):
        push_function_mode(mode)
    try:
        yield
    finally:
        for _ in others:
            pop_function_mode()
        for mode in modes:
            push_function_mode(mode)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a dense tensor of no subclass, that no transform wraps."""
    is_wrapped = _C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) is Tensor and tensor.layout == torch.strided and not is_wrapped
