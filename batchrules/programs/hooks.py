"""A module's full backward hooks, which PyTorch skips under vmap and refuses under ``grad``."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._torch import layers
from batchrules.core.batched import Batched
from batchrules.programs import attach, watcher
from batchrules.programs.attach import Vmap

Grads = tuple[Tensor | None, ...]
# Gets the gradients, and the batch size of each vmap that has returned since, outermost first.
Listener = Callable[[Grads, tuple[int, ...]], Grads]


class _Tap(torch.autograd.Function):
    """The identity. Its gradients pass through a listener, with a leading dim for each vmap."""

    @staticmethod
    def forward(listener: Listener, sizes: tuple[int, ...], count: int, *tensors: Tensor) -> Any:
        return tuple(x.view_as(x) for x in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.listener, ctx.sizes, ctx.count, *tensors = inputs
        ctx.extra = len(tensors) - ctx.count
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        needs = ctx.needs_input_grad[3:]
        needed = tuple(g if need else None for g, need in zip(grads, needs, strict=False))
        return None, None, None, *ctx.listener(needed, ctx.sizes), *[None] * ctx.extra

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tuple(t if t is None else t.view_as(t) for t in tangents[3:][: ctx.count])

    @staticmethod
    def vmap(
        info: Any, dims: Any, listener: Listener, sizes: Any, count: int, *tensors: Any
    ) -> Any:
        operands = (Batched(*pair, info.batch_size) for pair in zip(tensors, dims[3:], strict=True))
        batches = (operand.expand() for operand in operands)
        return _Tap.apply(listener, (info.batch_size, *sizes), count, *batches), 0


class ModuleHooks:
    """For one call of a module, with the methods of the ``BackwardHook`` that it replaces."""

    def __init__(self, vmap: Vmap, module: Any, hooks: Sequence[Any], pre_hooks: Sequence[Any]):
        self.vmap, self.module, self.hooks, self.pre_hooks = vmap, module, hooks, pre_hooks
        self.input_count, self.taps_inputs = 0, False
        self.grad_outputs: dict[tuple[int, ...], Grads] = {}

    def setup_input_hook(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tapped(args, self._at_inputs)
        self.input_count, self.taps_inputs = len(args), tapped is not args
        return tapped

    def setup_output_hook(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return _tapped(result, self._at_outputs)
        return _tapped((result,), self._at_outputs)[0]

    def _at_outputs(self, grads: Grads, sizes: tuple[int, ...]) -> Grads:
        for hook in self.pre_hooks:
            grads = self._call(hook, sizes, grads)
        self.grad_outputs[sizes] = grads
        if not self.taps_inputs:
            self._at_inputs((None,) * self.input_count, sizes)
        return grads

    def _at_inputs(self, grads: Grads, sizes: tuple[int, ...]) -> Grads:
        grad_outputs = self.grad_outputs.pop(sizes, None)
        for hook in () if grad_outputs is None else self.hooks:
            grads = self._call(hook, sizes, grads, grad_outputs)
        return grads

    def _call(self, hook: Any, sizes: tuple[int, ...], *grads: Any) -> Grads:
        """What the hook makes of the first of ``grads``."""

        def one(*own: Grads) -> Grads | None:
            with watcher.watching_again():
                changed = hook(self.module, *own)
            if changed is not None and len(changed) != len(own[0]):
                raise RuntimeError(
                    "Backward hook returned an invalid number of gradients, "
                    f"got {len(changed)}, but expected {len(own[0])}"
                )
            return changed

        def at(index: tuple[int, ...]) -> Grads | None:
            return one(*pytree.tree_map_only(Tensor, lambda g: g[index], grads))

        if not sizes:
            return one(*grads) or grads[0]
        slices = itertools.product(*map(range, sizes))
        first = next(slices, None)
        if first is None:
            return grads[0]
        if at(first) is not None:
            return self._batched(one, len(sizes), grads)
        # A hook that only looks usually keeps what it sees, which must then be plain slices.
        changes = [(index, changed) for index in slices if (changed := at(index)) is not None]
        result = [g if g is None or not changes else g.clone() for g in grads[0]]
        for index, changed in changes:
            for whole, part in zip(result, changed, strict=True):
                if whole is not None:
                    whole[index] = 0 if part is None else part
        return tuple(result)

    def _batched(self, one: Callable[..., Any], depth: int, grads: Any) -> Grads:
        def present(*own: Grads) -> dict[int, Tensor]:
            pairs = enumerate(zip(own[0], one(*own) or own[0], strict=True))
            return {
                at: torch.zeros_like(old) if new is None else new
                for at, (old, new) in pairs
                if old is not None
            }

        dims = pytree.tree_map(lambda g: None if g is None else 0, grads)
        mapped = present
        for _ in range(depth):
            mapped = self.vmap(mapped, dims, randomness="different")
        return tuple(map(mapped(*grads).get, range(len(grads[0]))))


def _tapped(items: tuple[Any, ...], listener: Listener) -> tuple[Any, ...]:
    """``listener`` gets a gradient or None for each item."""
    places = [at for at, x in enumerate(items) if isinstance(x, Tensor) and layers.records_grad(x)]
    if not places:
        return items
    count, tensors = len(items), [items[at] for at in places]

    def spread(grads: Grads, sizes: tuple[int, ...]) -> Grads:
        by_place = dict(zip(places, grads, strict=True))
        changed = listener(tuple(map(by_place.get, range(count))), sizes)
        return tuple(changed[at] for at in places)

    tapped = _Tap.apply(spread, (), len(tensors), *tensors, *attach.markers(*tensors))
    by_place = dict(zip(places, tapped, strict=True))
    merged = [by_place.get(at, item) for at, item in enumerate(items)]
    return tuple(merged) if type(items) is tuple else type(items)(*merged)
