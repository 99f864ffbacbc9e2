"""The last resort: calling the function on one slice after another."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from batchrules._torch import layers, randomness, stock_vmap, wrappers
from batchrules._torch.stock_vmap import Inputs
from batchrules.programs import calls, captured
from batchrules.programs.calls import Args, Kwargs
from batchrules.programs.draws import Generators, Tape
from batchrules.programs.run import current_scope, entered, scope_beneath
from batchrules.programs.verdicts import Loop


class LoopWarning(UserWarning):
    """``batchrules.vmap`` could not batch a program, and called it on one slice at a time."""

    __module__ = "batchrules"


_bans: list[None] = []
# What ``warnings`` has shown, by file, as it keeps that in each module's globals.
_shown: dict[str, dict[Any, Any]] = {}


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    """Raise in the place of looping, in all threads."""
    _bans.append(None)
    try:
        yield
    finally:
        _bans.pop()


def is_forbidden() -> bool:
    return bool(_bans)


def describe(loop: Loop) -> str:
    filename, lineno = loop.place
    source = linecache.getline(filename, lineno).strip()
    return f"at {filename}:{lineno}, `{source}`: {loop.cause}. {loop.way_out}"


def warn(loop: Loop) -> None:
    message = f"batchrules.vmap ran the plain loop, {describe(loop)}"
    registry = _shown.setdefault(loop.place.filename, {})
    warnings.warn_explicit(message, LoopWarning, *loop.place, registry=registry)


def outputs_of(
    func: Callable[..., Any],
    inputs: Inputs,
    setting: str,
    generators: Generators,
    tapes: Sequence[Tape] | None,
) -> list[Any]:
    """``tapes`` hold what each slice has drawn so far, if the program has seen any of that."""
    scope = scope_beneath(wrappers.depth() + 1)._replace(is_looping=True)
    outputs = []
    with contextlib.ExitStack() as context:
        context.enter_context(entered(scope))
        if {"Grad", "Jvp"} & set(layers.transforms()):
            context.enter_context(around_derivative())
        if setting == "error":
            context.enter_context(randomness.forbidden())
        level = context.enter_context(randomness.shared_layer()) if tapes else 0
        is_flat = inputs.spec.num_nodes == len(inputs.leaves) + 1
        columns = map(_slices, inputs.leaves, inputs.dims, itertools.repeat(inputs.size))
        for row, leaves in enumerate(zip(*columns, strict=True)):
            if setting == "same":
                generators.rewind()
            if tapes:
                scope.tapes[level] = tapes[row]
            outputs.append(
                func(*(leaves if is_flat else pytree.tree_unflatten(leaves, inputs.spec)))
            )
    return outputs


def _slices(leaf: Any, dim: int | None, size: int) -> Iterable[Any]:
    if dim is None:
        return itertools.repeat(leaf, size)
    # Autograd would refuse writes to the results of unbind.
    return (leaf.select(dim, row) for row in range(size))


def around_derivative() -> contextlib.AbstractContextManager[Any]:
    """Under ``grad`` the loop needs a mode too. Elsewhere one would double the cost of an op."""
    scope = current_scope()
    return _AsPlainAutograd() if scope and scope.is_looping else contextlib.nullcontext()


class _AsPlainAutograd(TorchFunctionMode):
    """Allows what ``grad`` refuses and plain autograd does not."""

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.numpy, Tensor.__array__, Tensor.tolist):
            plain, levels = wrappers.by_level(args[0])
            if not levels and (func is Tensor.tolist or not args[0].requires_grad):
                with wrappers.unseen():
                    return func(plain.detach(), *args[1:], **kwargs)
        if calls.sets_own_data(func, args):
            return None
        if calls.name_of(func) == "data.__set__" and _may_swap_data(*args):
            with wrappers.unseen():
                return func(*map(wrappers.innermost, args))
        if "requires_grad" in calls.name_of(func):
            return stock_vmap.allowing_requires_grad(func, *args, **kwargs)
        if kwargs.get("inplace") or kwargs.get("out") is not None or calls.may_write(func):
            return captured.write(func, args, kwargs)
        return func(*args, **kwargs)


def _may_swap_data(target: Tensor, new: Any) -> bool:
    """A wrapper keeps the layout that it was made with, and a result may be saved for backward."""
    if not isinstance(new, Tensor) or layers.batch_levels(target) or layers.batch_levels(new):
        return False
    is_alike = (target.shape, target.stride(), target.dtype) == (new.shape, new.stride(), new.dtype)
    return wrappers.innermost(target) is target or (is_alike and target.is_leaf)
