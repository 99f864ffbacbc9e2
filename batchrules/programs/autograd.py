"""Plain autograd inside a run.

A batch wrapper hides the graph, which is recorded on the tensor under it. Slices do not mix there,
so the gradient of their sum with respect to a batched tensor is each slice's own.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import autograd_graph, layers, stock_vmap, wrappers
from batchrules.programs import errors, fresh, writes
from batchrules.programs.calls import Args, Function, Kwargs
from batchrules.programs.run import Run, entered, scope_beneath
from batchrules.programs.verdicts import Loop, Restart

_GRAD = inspect.signature(torch.autograd.grad)
_WAY_OUT = "Use torch.func.grad or torch.func.vjp there."


def get_flag(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``requires_grad`` and ``is_leaf``."""
    return func(wrappers.under_batching(args[0]))


def set_requires_grad(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    inner = wrappers.under_batching(tensor)
    result = stock_vmap.allowing_requires_grad(func, inner, *rest, **kwargs)
    return None if result is None else tensor


def get_grad_fn(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    is_hidden = run.batches(args[0]) and wrappers.is_batched_on_top(args[0])
    if is_hidden and func(wrappers.under_batching(args[0])) is not None:
        way_out = "For a module's hook, use register_full_backward_hook."
        run.drop(Loop("grad_fn is read, which stands for all slices at once", way_out))
    return func(*args)


def get_data(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return writes.call(run, wrappers.data_of, args, kwargs)


def deep_copy(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The transforms' wrappers have no storage to copy."""
    tensor, memo = args
    if not layers.batch_levels(tensor) or any(x.requires_grad for x in layers.peel(tensor)):
        return writes.call(run, func, args, kwargs)
    return memo.setdefault(id(tensor), writes.call(run, Tensor.clone, (tensor,), {}))


def grad(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    given = _GRAD.bind(*args, **kwargs).arguments if kwargs.keys() & {"outputs", "inputs"} else None
    outputs, inputs = (given["outputs"], given["inputs"]) if given else args[:2]
    is_ours = wrappers.depth() == run.level and run.is_open()
    try:
        if not is_ours or not all(isinstance(x, Tensor) for x in (*outputs, *inputs)):
            return fresh.note(run, func(*args, **kwargs), func, args, kwargs)
        if any(wrappers.under(x, run.level) is not x for x in inputs):  # The pullback of a vjp.
            return fresh.note(run, func(*args, **kwargs), func, args, kwargs)
        if not any(map(run.batches, (*outputs, *inputs))):
            return fresh.note(run, func(*args, **kwargs), func, args, kwargs)
        return _beneath(run, func, outputs, inputs, kwargs)
    except Exception as error:
        if not run.is_open():
            raise
        errors.give_up(run, error, func)


def _beneath(run: Run, func: Function, outputs: Any, inputs: Any, options: Kwargs) -> Any:
    # How many dims the cotangents and the gradients have in front.
    lead = int(bool(options.get("is_grads_batched")))
    _require_per_slice(run, [x for x in inputs if not run.batches(x)])
    own = [run.widened.get(id(x), x) if not run.batches(x) else x for x in inputs]
    cotangents = options.get("grad_outputs")
    cotangents = [cotangents] if isinstance(cotangents, Tensor) else cotangents
    cotangents = [
        torch.ones_like(y) if g is None and y.numel() == 1 else g
        for y, g in zip(outputs, cotangents or [None] * len(outputs), strict=True)
    ]
    if any(
        g is None or g.shape[lead:] != y.shape for y, g in zip(outputs, cotangents, strict=True)
    ):
        raise RuntimeError("grad needs grad_outputs of the shapes of its outputs, or a scalar")
    targets, dims = zip(*(layers.unwrap(x, run.level) for x in own), strict=True)
    # What reaches a shared input other than through its copies would be the sum over the slices.
    bypassed = [
        (wrappers.under_batching(x), None if copy is x else wrappers.under_batching(copy))
        for x, copy in zip(inputs, own, strict=True)
        if not run.batches(x)
    ]
    with wrappers.beneath(run.level), entered(scope_beneath(run.level)), torch.enable_grad():
        ys, gs = (
            [wrappers.batch_first(x, run.level, run.size) for x in xs]
            for xs in (outputs, cotangents)
        )
        for shared, copy in bypassed:
            if autograd_graph.reaches([*map(wrappers.under_batching, ys)], shared, avoiding=copy):
                run.drop(Loop("a gradient flows through a graph from before the call", _WAY_OUT))
        grads = func(ys, targets, **{**options, "grad_outputs": [g.movedim(0, lead) for g in gs]})
    pairs = zip(grads, dims, strict=True)
    return tuple(
        g if g is None or dim is None else layers.wrap(g, dim + lead, run.level) for g, dim in pairs
    )


def _require_per_slice(run: Run, shared: list[Tensor]) -> None:
    """The gradient of a shared tensor would be the sum over the slices."""
    for tensor in shared:
        site = run.fresh.get(wrappers.memory_of(tensor)) or run.detached.get(id(tensor))
        if site:
            fresh.batch_from_birth(run, site, "each slice wants its own gradient of a new tensor")
    if new := {id(x): x for x in shared if id(x) not in run.state.differentiated}:
        run.state.differentiated.update(new)
        run.hints.is_careful = True
        run.drop(Restart("each slice wants its own gradient of a shared tensor"))
