"""``batchrules.vmap``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from batchrules._torch import stock_vmap
from batchrules._torch.patches import Patches
from batchrules._torch.stock_vmap import Inputs
from batchrules.core import dispatch
from batchrules.programs import buffers, draws, functions, hooks, joining, plain_loop
from batchrules.programs.regrouping import Call
from batchrules.programs.run import Hints, Scope, current_scope
from batchrules.programs.watcher import Watcher

P = ParamSpec("P")
R = TypeVar("R")


def vmap(
    func: Callable[P, R],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[P, R]:
    """``torch.func.vmap`` for whole programs: the result is that of a loop over the slices.

    ``func`` may branch on values, write into tensors, update running statistics, and use
    autograd, custom functions, hooks and checkpoints. It may be called more than once, so its
    Python side effects may repeat. What cannot be batched runs as the loop, with a
    ``LoopWarning``. The first call installs the rules, unless some are installed.
    """
    stock_vmap.check_options(randomness, chunk_size)
    hints = Hints()

    def call(args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = stock_vmap.flatten(func, in_dims, out_dims, args)
        if not dispatch.is_installed():
            dispatch.install_unless_installed()
        if randomness == "different":
            draws.start_taping()
        bound = functools.partial(func, **kwargs) if kwargs else func
        return _in_scope(lambda: _in_chunks(bound, inputs, out_dims, randomness, hints, chunk_size))

    @functools.wraps(func, updated=())
    def mapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():  # A graph cannot regroup, so this runs between graphs.
            return torch.compiler.disable(call)(args, kwargs)
        return call(args, kwargs)

    return mapped


_patches = Patches(
    functools.partial(functions.apply, vmap),
    functools.partial(hooks.ModuleHooks, vmap),
    plain_loop.around_derivative,
    buffers.before_replacing,
    Watcher,
)


def _in_scope(compute: Callable[[], Any]) -> Any:
    if current_scope() is not None:
        return compute()
    scope, restore_modes = Scope((), {}, []), stock_vmap.restorer()

    def leave() -> None:
        stock_vmap.set_scope(None)
        _patches.release(compute)

    try:
        _patches.acquire(compute)
        stock_vmap.set_scope(scope)
        result = compute()
        leave()
    except BaseException:  # Unlike ``finally``, this covers a Ctrl-C in ``leave`` too.
        restore_modes()
        leave()
        raise
    if scope.loops:
        plain_loop.warn(scope.loops[0])
    return result


def _in_chunks(
    func: Any, inputs: Inputs, out_dims: Any, setting: str, hints: Hints, chunk_size: int | None
) -> Any:
    if chunk_size is None or chunk_size >= inputs.size:
        generators = draws.Generators(is_used=setting != "error")
        return Call(func, inputs, out_dims, setting, hints, generators).result()
    parts: list[joining.Part] = []
    shared = draws.Generators(is_used=setting == "same")
    for start in range(0, inputs.size, chunk_size):
        rows = range(start, min(start + chunk_size, inputs.size))
        pairs = zip(inputs.leaves, inputs.dims, strict=True)
        leaves = [x if dim is None else x.narrow(dim, start, len(rows)) for x, dim in pairs]
        chunk = inputs._replace(size=len(rows), leaves=leaves)
        generators = draws.Generators(is_used=True) if setting == "different" else shared
        call = Call(func, chunk, out_dims, setting, hints, generators, first_row=start)
        parts.append((rows, call.result()))
    return joining.of_groups(parts, out_dims)
