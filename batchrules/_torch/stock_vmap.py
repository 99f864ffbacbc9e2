"""The steps of ``torch.func.vmap``, one by one, with its checks and its messages."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import apis
from torch._functorch import vmap as _vmap
from torch.utils import _pytree as pytree

from batchrules._torch import thread_flags

_C: Any = torch._C
_SCOPE = "batchrules.scope"


class Inputs(NamedTuple):
    size: int
    dims: list[int | None]
    leaves: list[Any]
    spec: pytree.TreeSpec


def check_options(randomness: str, chunk_size: int | None) -> None:
    apis.vmap(print, randomness=randomness, chunk_size=chunk_size)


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
    return thread_flags.get(_SCOPE)


def set_scope(value: object) -> None:
    thread_flags.put(_SCOPE, value)


def allowing_requires_grad(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that sets ``requires_grad``, which the transforms refuse."""
    before = _C._functorch.get_inplace_requires_grad_allowed()
    try:
        _C._functorch.set_inplace_requires_grad_allowed(True)
        return func(*args, **kwargs)
    finally:
        _C._functorch.set_inplace_requires_grad_allowed(before)


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
name_of = _vmap._get_name


def restorer() -> Callable[[], None]:
    """A function that puts this thread's modes back as they are now."""
    count = _C._len_torch_function_stack()
    records, pushes_forward = _C.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def restore() -> None:
        while _C._len_torch_function_stack() > count:
            pop_function_mode()
        _C._set_grad_enabled(records)
        _C._set_fwd_grad_enabled(pushes_forward)

    return restore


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
