"""An ``autograd.Function`` that ``torch.func`` refuses: one without ``setup_context`` or ``vmap``.

Its ``forward`` runs in the midst of the transforms, as any other code of the program, with
recording off. Its derivatives are then attached to the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx
from torch.utils import _pytree as pytree

from batchrules._torch import autograd_graph, layers, patches
from batchrules.programs import attach, watcher
from batchrules.programs.attach import Attach, Derivatives, Tensors, Vmap


class _Context(FunctionCtx):
    """Stands in for the ``ctx``, and keeps what the function leaves on it."""

    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...]
    saved_tensors: Any

    @property
    def saved_variables(self) -> Any:
        return self.saved_tensors


class _Saved(NamedTuple):
    """In the place of a tensor on the ``ctx``: which of the saved ones it is."""

    number: int


def apply(vmap: Vmap, function: type[Function], /, *args: Any, **kwargs: Any) -> Any:
    ctx = _Context()
    ctx.needs_input_grad = tuple(isinstance(x, Tensor) and layers.records_grad(x) for x in args)
    is_recorded = any(ctx.needs_input_grad) or layers.in_forward_mode()
    with torch.no_grad(), autograd_graph.forward_mode_disabled():
        if patches.is_old_style(function):
            output = patches.own_forward(function)(ctx, *args, **kwargs)
        else:
            output = function.forward(*args, **kwargs)
            function.setup_context(ctx, args, output)
    outputs = list(output) if isinstance(output, tuple) else [output]
    tracked = [at for at, x in enumerate(outputs) if _is_differentiable(x, ctx)]
    for at, x in enumerate(outputs):
        if isinstance(x, Tensor) and not _is_among(x, ctx.dirty_tensors):
            outputs[at] = x.detach()
    if is_recorded and tracked:
        given = list(output) if isinstance(output, tuple) else [output]
        results = _attached(vmap, function, ctx, args, given, tracked)
        for at, result in zip(tracked, results, strict=True):
            is_dirty = _is_among(given[at], ctx.dirty_tensors)
            outputs[at] = given[at].copy_(result) if is_dirty else result
    return tuple(outputs) if isinstance(output, tuple) else outputs[0]


def _is_among(tensor: Any, tensors: Sequence[Any]) -> bool:
    return any(tensor is other for other in tensors)


def _is_differentiable(output: Any, ctx: _Context) -> bool:
    is_continuous = isinstance(output, Tensor) and (
        output.is_floating_point() or output.is_complex()
    )
    return is_continuous and not _is_among(output, ctx.non_differentiable)


def _attached(
    vmap: Vmap, function: Any, ctx: _Context, args: Any, outputs: list[Any], tracked: list[int]
) -> Any:
    given = [at for at, x in enumerate(args) if isinstance(x, Tensor)]
    inputs, dirty = [args[at] for at in given], ctx.dirty_tensors
    with autograd_graph.forward_mode_disabled():
        results = [outputs[at].detach() for at in tracked]
    results = [
        x.clone() if _is_among(outputs[at], dirty) else x
        for at, x in zip(tracked, results, strict=True)
    ]
    # A saved input or result keeps its place in the graph, for the second derivative.
    places = {id(outputs[at]): len(inputs) + n for n, at in enumerate(tracked)}
    places |= {id(x): n for n, x in enumerate(inputs) if not _is_among(x, dirty)}
    tensors, saved = [*inputs, *results], []

    def save(tensor: Tensor) -> _Saved:
        if id(tensor) not in places:
            places[id(tensor)] = len(tensors)
            tensors.append(tensor)
        saved.append(places[id(tensor)])
        return _Saved(len(saved) - 1)

    kept = {k: v for k, v in vars(ctx).items() if k not in ("dirty_tensors", "non_differentiable")}
    formulas = _Formulas(
        function,
        {name: _mapped(Tensor, save, value) for name, value in kept.items()},
        given,
        [_is_among(x, dirty) for x in args],
        tracked,
        [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in outputs],
    )
    counts = len(inputs), len(results)
    how = Derivatives(*counts, saved, formulas.backward, formulas.jvp, ctx.materialize_grads, vmap)
    return Attach.apply(how, *tensors, *attach.markers(*tensors[: len(inputs) + 1]))


def _mapped(kind: type, change: Any, value: Any) -> Any:
    """What holds nothing of that kind stays the object that it is."""

    def is_wanted(item: Any) -> bool:
        return isinstance(item, kind)

    if not pytree.tree_any(is_wanted, value, is_leaf=is_wanted):
        return value
    return pytree.tree_map_only(kind, change, value, is_leaf=is_wanted)


class _Formulas(NamedTuple):
    """The function's own derivatives, in terms of just the tensors that ``Attach`` knows."""

    function: Any
    attributes: dict[str, Any]
    # Which arguments are tensors, which were written, and which outputs have derivatives.
    given: list[int]
    is_dirty: list[bool]
    tracked: list[int]
    outputs: list[Any]

    def backward(self, saved: Tensors, grads: Tensors, needs: Sequence[bool]) -> Tensors:
        ctx = self._context(saved)
        ctx.saved_tensors = tuple(ctx.to_save)
        needed = dict(zip(self.given, needs, strict=True))
        ctx.needs_input_grad = tuple(needed.get(at, False) for at in range(len(self.is_dirty)))
        incoming = dict(zip(self.tracked, grads, strict=True))
        own = self.function
        with watcher.watching_again():
            for at, like in enumerate(self.outputs):
                if at not in incoming and like and ctx.materialize_grads:
                    incoming[at] = torch.zeros(like[0], dtype=like[1], device=like[2])
            formula = own.backward if own.vjp is Function.vjp else own.vjp
            found = formula(ctx, *map(incoming.get, range(len(self.outputs))))
        found = found if isinstance(found, tuple) else (found,)
        count = len(self.is_dirty)
        if len(found) < count or any(extra is not None for extra in found[count:]):
            raise RuntimeError(
                f"function {own.__name__}Backward returned an incorrect number of gradients "
                f"(expected {count}, got {len(found)})"
            )
        return [found[at] for at in self.given]

    def jvp(self, saved: Tensors, tangents: Tensors, needs: Sequence[bool]) -> Tensors:
        ctx = self._context(saved)
        ctx.saved_tensors = tuple(ctx.saved_for_forward)
        incoming = dict(zip(self.given, tangents, strict=True))
        with watcher.watching_again():
            own = [incoming.get(at) for at in range(len(self.is_dirty))]
            own = [
                t.clone() if d and t is not None else t
                for t, d in zip(own, self.is_dirty, strict=True)
            ]
            found = self.function.jvp(ctx, *own)
        return [found[at] for at in self.tracked] if isinstance(found, tuple) else [found]

    def _context(self, saved: Tensors) -> _Context:
        ctx = _Context()
        for name, value in self.attributes.items():
            setattr(ctx, name, _mapped(_Saved, lambda slot: saved[slot.number], value))
        return ctx
