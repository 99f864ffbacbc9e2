"""The function mode that sees each call of a run: every write before it happens, and every error
before the program does."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchrules._torch import layers, stock_vmap, wrappers
from batchrules.programs import autograd, batch_norm, calls, fresh, reads, writes
from batchrules.programs.calls import Args, Function, Kwargs
from batchrules.programs.run import Run, open_runs

Handler = Callable[[Run, Function, Args, Kwargs], Any]
_call = writes.call


class Watcher(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        self.run = run

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        handler, run = _handler_for(func), self.run
        if handler is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        if kwargs or handler is not _call or run.hints.is_careful:
            return handler(run, func, args, kwargs or {})
        # Most calls come here. It is ``writes.call`` unfolded, to save Python calls.
        try:
            result = func(*args)
        except Exception as error:
            result = writes.recover(run, error, func, args, {})
        if type(result) is Tensor and wrappers.level_of(result) == run.level:
            return result
        return fresh.note(run, result, func, args, {})


@contextlib.contextmanager
def watching_again() -> Iterator[None]:
    """For the program's code in a backward pass, where PyTorch has set the modes aside."""
    present = [mode.run for mode in stock_vmap.function_modes() if isinstance(mode, Watcher)]
    with contextlib.ExitStack() as modes:
        for run in open_runs():
            if run not in present:
                modes.enter_context(Watcher(run))
        yield


def _from_data(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``torch.tensor`` and its kin would read each entry that is a tensor."""
    like = args[0] if func is Tensor.new_tensor else None
    data = args[-1] if args else None
    if not (
        isinstance(data, list | tuple) and any(map(layers.batch_levels, calls.tensors_in(data)))
    ):
        return _make(run, func, args, kwargs)
    dtype = kwargs.get("dtype") or (None if like is None else like.dtype)
    device = kwargs.get("device") or (None if like is None else like.device)
    with Watcher(run):
        made = fresh.of_entries(data, dtype, device)
        if made is not None:
            return made.requires_grad_(kwargs.get("requires_grad", False))
    return _make(run, func, args, kwargs)


def _make(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A factory. A batch wrapper would swallow its ``requires_grad=True``."""
    if not kwargs.get("requires_grad"):
        return writes.call(run, func, args, kwargs)
    made = writes.call(run, func, args, {**kwargs, "requires_grad": False})
    return autograd.set_requires_grad(run, Tensor.requires_grad_, (made,), {})


def _full(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``torch.full`` and its kin would read a value that is a tensor."""
    is_named = "fill_value" in kwargs
    value = kwargs["fill_value"] if is_named else args[-1]
    if not (isinstance(value, Tensor) and run.batches(value)) or value.dim() or "out" in kwargs:
        return _make(run, func, args, kwargs)
    number = torch.zeros((), dtype=value.dtype, device="cpu").item()
    kwargs = {**kwargs, "fill_value": number}
    with Watcher(run):
        made = func(*args[: None if is_named else -1], **{**kwargs, "requires_grad": False})
        filled = run.per_slice(made).copy_(value.detach())
        return filled.requires_grad_(kwargs.get("requires_grad", False))


_BY_NAME: dict[str, Handler] = {
    "__getitem__": writes.get_item,
    "__setitem__": writes.set_item,
    "tolist": reads.to_list,
    **dict.fromkeys(reads.CONVERSIONS, reads.to_number),
    **dict.fromkeys(("full", "full_like", "new_full"), _full),
    "__deepcopy__": autograd.deep_copy,
    "data.__get__": autograd.get_data,
    "requires_grad.__get__": autograd.get_flag,
    "is_leaf.__get__": autograd.get_flag,
    "grad_fn.__get__": autograd.get_grad_fn,
    "requires_grad.__set__": autograd.set_requires_grad,
    "requires_grad_": autograd.set_requires_grad,
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "new_tensor"), _from_data),
}
_FACTORIES = ("zeros", "ones", "full", "empty", "rand", "new_", "linspace", "arange", "eye")


@functools.lru_cache(maxsize=4096)
def _handler_for(func: Function) -> Handler | None:
    name = calls.name_of(func)
    if calls.only_describes(func):
        return None
    if func is torch.autograd.grad:
        return autograd.grad
    if func in batch_norm.PARAMETERS:
        return batch_norm.normalize
    if name in _BY_NAME:
        return _BY_NAME[name]
    if calls.reshapes_in_place(func):
        return writes.reshape
    if calls.may_write(func):
        return writes.write
    return _make if name.startswith(_FACTORIES) else writes.call
