"""A copy of part of a tensor that behaves as a view of it: each sees the other's writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batchrules.authoring import ask, assign, aten, map_tensors, peel


def window(source: Tensor, dim: int, index: Tensor) -> Tensor:
    link = _Link(source, dim, index)
    return _Window.of(link.copy, link)


class _Link:
    """Keeps a copy and its source in step, by the counts of their writes."""

    def __init__(self, source: Tensor, dim: int, index: Tensor) -> None:
        self.source, self.dim, self.index = source, dim, index
        self.records_grad = torch.is_grad_enabled()
        self.copy = source.index_select(dim, index)
        if "Functionalize" in ask.transforms() and ask.transforms()[-1] == "Jvp":
            self.copy = _with_tangent(self.copy)
        if ask.write_count(self.copy) is None:
            with torch.inference_mode(False), torch.no_grad():
                self.copy = self.copy.clone()
        self._note_counts()

    def refresh(self) -> None:
        if self.source_count is None or self.source_count != ask.write_count(self.source):
            with torch.set_grad_enabled(self.records_grad):
                assign(self.copy, self.source.index_select(self.dim, self.index))
            self._note_counts()

    def is_written(self) -> bool:
        return self.copy_count != ask.write_count(self.copy)

    def write_back(self) -> None:
        # Autograd saves what is written, and the copy may change again before the backward.
        self.source.index_copy_(self.dim, self.index, self.copy.clone())
        self._note_counts()

    def _note_counts(self) -> None:
        self.source_count = ask.write_count(self.source)
        self.copy_count = ask.write_count(self.copy)


class _Window(Tensor):
    link: _Link

    @classmethod
    def of(cls, tensor: Tensor, link: _Link) -> _Window:
        window = aten.alias(tensor)  # make_fx loses track of what ``as_subclass`` returns.
        window.__class__ = cls
        window.link = link
        return window

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors: list[Tensor] = []
        map_tensors(tensors.append, (args, kwargs))
        links = list(dict.fromkeys(x.link for x in tensors if isinstance(x, cls)))

        def follow_views(x: Tensor) -> Tensor:
            if not isinstance(x, cls):
                for link in links:
                    if ask.memory_of(x) is ask.memory_of(link.copy):
                        return cls.of(x, link)
            return x

        def call() -> Any:
            for link in links:
                link.refresh()
            # Until its grad_fn is read, a view of a refreshed copy passes for a leaf.
            for layer in (layer for x in tensors if isinstance(x, cls) for layer in peel(x)):
                _ = layer.grad_fn
            # Only a subscript takes a 0-d index that differs between slices.
            result = args[0][args[1]] if func is Tensor.__getitem__ else func(*args, **kwargs)
            _write_back([link for link in links if link.is_written()])
            # A named tuple or a size holds no views, and would lose its type.
            may_hold_views = isinstance(result, Tensor) or type(result) in (list, tuple)
            return map_tensors(follow_views, result) if may_hold_views else result

        # Within the base class's handler, instances count as plain tensors.
        return Tensor.__torch_function__(call, ())


def _with_tangent(x: Tensor) -> Tensor:
    """A view gets its first tangent through ``as_strided``, which has no functional batch rule."""
    if forward_ad.unpack_dual(x).tangent is not None or not x.is_floating_point():
        return x
    return forward_ad.make_dual(x, torch.zeros_like(x)).clone()


def _write_back(links: list[_Link]) -> None:
    sources = {id(ask.memory_of(link.source)) for link in links}
    if len(sources) < len(links):
        raise RuntimeError(
            "vmap: one call wrote to two results of narrow at a batched start, which may overlap. "
            "Write to them one after the other."
        )
    for link in links:
        link.write_back()
