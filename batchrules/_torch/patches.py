"""Python attributes of PyTorch that are replaced while a ``batchrules.vmap`` runs.

PyTorch offers no hook at these places. Threads outside such a call get the originals.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch._functorch import eager_transforms
from torch._functorch.utils import enable_single_level_autograd_function
from torch._higher_order_ops import utils as higher_order
from torch.autograd import Function
from torch.autograd import function as functions

from batchrules._torch import stock_vmap, wrappers

_NO_SETUP = Function.setup_context
_attribute_of: Any = type.__getattribute__
_BUFFER_HOOKS = torch.nn.modules.module, "_global_buffer_registration_hooks"
_CHECKPOINT = "_checkpoint_without_reentrant_generator"
_COND, _WHILE_LOOP = "_cond_op_wrapper", "_while_loop_op_wrapper"


def is_old_style(function: type[Function]) -> bool:
    """Whether its ``forward`` takes the ``ctx``."""
    return _attribute_of(function, "setup_context") is _NO_SETUP


def own_forward(function: type[Function]) -> Callable[..., Any]:
    return _attribute_of(function, "forward")


class Patches:
    """In place for as long as any thread is between ``acquire`` and ``release``.

    ``apply_function(cls, *args)`` serves the functions that ``torch.func`` refuses.
    ``module_hooks`` stands in for ``torch.utils.hooks.BackwardHook``. ``around_derivative()`` is
    entered with each ``grad`` and ``jvp``. ``buffer_hook`` hears of each assignment to a buffer.
    Fast paths do not see modes of the type ``mode``.
    """

    def __init__(
        self,
        apply_function: Callable[..., Any],
        module_hooks: Callable[..., Any],
        around_derivative: Callable[[], contextlib.AbstractContextManager[Any]],
        buffer_hook: Callable[..., None],
        mode: type,
    ) -> None:
        checkpoint = torch.utils.checkpoint
        generator = f"{_CHECKPOINT}_impl" if hasattr(checkpoint, f"{_CHECKPOINT}_impl") else None
        nesting = functools.partial(_nesting, around_derivative)
        self._replacements: list[tuple[Any, str, Callable[..., Any]]] = [
            (functions, "custom_function_call", functools.partial(_call_function, apply_function)),
            (checkpoint, generator or _CHECKPOINT, _no_checkpoint),
            (higher_order, "_hop_compile_and_call", _run_control_flow)
            if hasattr(higher_order, "_hop_compile_and_call")
            else (torch, "compile", _compile_all_but_control_flow),
            (torch.nn.modules.module, "BackwardHook", functools.partial(_hooks, module_hooks)),
            (torch.overrides, "has_torch_function", functools.partial(_overrides, mode)),
            (eager_transforms, "grad_increment_nesting", nesting),
            (eager_transforms, "jvp_increment_nesting", nesting),
        ]
        self._buffer_hook = buffer_hook
        self._originals: dict[tuple[Any, str], Any] = {}
        self._users: set[object] = set()
        self._lock = threading.Lock()

    def acquire(self, user: object) -> None:
        with self._lock:
            self._users.add(user)
            if not self._originals:
                for owner, name, replacement in self._replacements:
                    original = self._originals[owner, name] = getattr(owner, name)
                    setattr(owner, name, functools.partial(_in_scope, replacement, original))
                # Not added to the table, over which another thread may be iterating.
                hooks = self._originals[_BUFFER_HOOKS] = getattr(*_BUFFER_HOOKS)
                setattr(*_BUFFER_HOOKS, ChainMap(hooks, {self: self._buffer_hook}))
                functions.FunctionMeta.__getattribute__ = _pass_as_new_style  # type: ignore

    def release(self, user: object) -> None:
        """Also undoes an ``acquire`` that Ctrl-C cut short."""
        with self._lock:
            self._users.discard(user)
            if not self._users:
                if "__getattribute__" in vars(functions.FunctionMeta):
                    del functions.FunctionMeta.__getattribute__
                for (owner, name), original in self._originals.items():
                    setattr(owner, name, original)
                self._originals.clear()


def _in_scope(replacement: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if stock_vmap.scope() is None:
        return original(*args, **kwargs)
    return replacement(original, *args, **kwargs)


def _pass_as_new_style(cls: Any, name: str) -> Any:
    """``Function.apply`` refuses an old-style class before it calls anything that can be replaced,
    and is often bound long before. So such a class pretends."""
    found = _attribute_of(cls, name)
    if name not in ("forward", "setup_context") or not (wrappers.depth() and stock_vmap.scope()):
        return found
    if cls is Function or not (issubclass(cls, Function) and is_old_style(cls)):
        return found
    return lambda *args, **kwargs: found(*args, **kwargs)


def _call_function(adapted: Any, original: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if cls is torch.utils.checkpoint.CheckpointFunction:
        function, _, *operands = args
        return function(*operands)
    if cls.__name__.startswith("GeneratedBackwardFor_"):
        return _apply_custom_op(cls, args)
    has_rule = cls.generate_vmap_rule or cls.vmap is not Function.vmap
    if is_old_style(cls) or not has_rule:
        return adapted(cls, *args, **kwargs)
    return original(cls, *args, **kwargs)


def _apply_custom_op(cls: Any, args: Any) -> Any:
    """``register_autograd`` applies its function from within one layer, for that layer alone."""
    redispatch = own_forward(cls)

    def forward(ctx: Any, *operands: Any) -> Any:
        with torch.enable_grad():  # Or the layers further out would not record the op.
            return redispatch(ctx, *operands)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(cls.backward)}
    one_layer: Any = type(cls.__name__, (functions._SingleLevelFunction,), methods)
    with enable_single_level_autograd_function():
        return one_layer.apply(*args)


def _no_checkpoint(original: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Recomputing needs saved-tensor hooks, which ``grad`` turns off, and the vmap still open."""
    return (None for _ in range(1)) if wrappers.depth() else original(*args, **kwargs)


def _run_control_flow(original: Any, fn: Any, args: Any, kwargs: Any = None) -> Any:
    """``torch.cond`` and ``while_loop`` as Python's own, so that no slice runs the other branch."""
    if fn.__name__ == _COND:
        predicate, if_true, if_false, operands = args
        return if_true(*operands) if predicate else if_false(*operands)
    if fn.__name__ == _WHILE_LOOP:
        goes_on, body, carried, _ = args
        result = tuple(carried)
        while goes_on(*torch.utils._pytree.tree_leaves(result)):
            result = body(*torch.utils._pytree.tree_leaves(result))
        return result
    return original(fn, args, kwargs)


def _compile_all_but_control_flow(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On torch 2.11, ``torch.cond`` and ``while_loop`` call ``torch.compile`` themselves."""
    if args and getattr(args[0], "__name__", None) in (_COND, _WHILE_LOOP):
        return lambda *operands: _run_control_flow(None, args[0], operands)
    return original(*args, **kwargs)


def _hooks(replacement: Any, original: Any, /, *args: Any) -> Any:
    return replacement(*args) if wrappers.depth() else original(*args)


def _overrides(mode: type, original: Any, operands: Any) -> bool:
    """Any mode takes ``TransformerEncoder`` off its inference path, whose results differ."""
    with stock_vmap.function_modes_hidden(mode):
        return original(operands)


@contextlib.contextmanager
def _nesting(around: Any, original: Any) -> Iterator[int]:
    with original() as level, around():
        yield level
