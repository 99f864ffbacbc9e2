"""Whose error it is when a call raises in a run: some slices', every slice's, or vmap's own."""

from __future__ import annotations

import itertools
import warnings
from typing import Any, NoReturn

from torch import Tensor

from batchrules._torch import layers, randomness, wrappers
from batchrules.core import agreement
from batchrules.programs import calls, plain_loop
from batchrules.programs.calls import Args, Function, Kwargs
from batchrules.programs.run import Run
from batchrules.programs.verdicts import Loop

WAY_OUT = "Wrap just that part in batchrules.sequential, and the rest stays batched."
_EXAMINED = "_batchrules_examined"


def summary(error: BaseException) -> str:
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first if len(first) < 200 else f'{first[:197]}...'}"


def examine(run: Run, error: Exception, func: Function, args: Args, kwargs: Kwargs) -> NoReturn:
    """Try the call on each slice alone. Raise the error that all of them meet, or drop the run."""
    if hasattr(error, _EXAMINED) or randomness.is_refusal(error) or not run.is_open():
        raise error
    operands = list(calls.operands(args, kwargs))
    sizes = dict(sorted(pair for x in operands for pair in layers.batch_sizes(x).items()))
    if 0 in sizes.values() or not all(map(layers.has_values, operands)):
        raise error
    with wrappers.unseen(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        places = itertools.product(*map(range, sizes.values()))
        outcomes = [_try(func, args, kwargs, dict(zip(sizes, at, strict=True))) for at in places]
    agrees = len(set(map(repr, outcomes))) == 1
    if agreement.listener is not None:
        what = f"whether {calls.name_of(func)} raises"
        agreement.listener(what, agreement.Table(outcomes, sizes), agrees)
    if not any(outcomes):
        run.drop(Loop(f"{calls.name_of(func)} cannot be batched ({summary(error)})", WAY_OUT))
    # Slices that still differ are those of a stock vmap, whose error this is.
    own = outcomes[0] if agrees and outcomes[0] else error
    setattr(own, _EXAMINED, True)
    raise own from None


def give_up(run: Run, error: Exception, func: Function) -> NoReturn:
    """For a call that cannot be tried again, since it runs the program's own code."""
    if plain_loop.is_forbidden() or randomness.is_refusal(error) or not run.size:
        raise error
    run.drop(Loop(f"{calls.name_of(func)} cannot be batched ({summary(error)})", WAY_OUT))


def _try(func: Function, args: Args, kwargs: Kwargs, at: dict[int, int]) -> Exception | None:
    def one_slice(operand: Tensor) -> Any:
        plain, levels = wrappers.by_level(operand)
        own = plain[tuple(at[level] for level in levels)] if levels else plain
        is_written = any(operand is target for target in targets)
        if is_written and 0 in own.stride():  # A copy would hide that its elements overlap.
            return own.new_empty_strided(own.shape, own.stride()).detach()
        own = own.detach().clone() if is_written else own.detach()
        if not any(layer.requires_grad for layer in layers.peel(operand)):
            return own
        is_leaf = wrappers.under_batching(operand).is_leaf
        return own.requires_grad_() if is_leaf else own.requires_grad_().clone()

    is_write = calls.may_write(func) or kwargs.get("inplace") or kwargs.get("out") is not None
    # Such calls as batch_norm write without saying so, but only to vectors and scalars.
    small = [x for x in calls.operands(args, kwargs) if x.dim() <= 1]
    targets = calls.targets(func, args, kwargs) if is_write else small
    try:
        args, kwargs = calls.replaced(one_slice, args, kwargs)
        func(*args, **kwargs)
    except Exception as error:
        return error.with_traceback(None)
    return None
