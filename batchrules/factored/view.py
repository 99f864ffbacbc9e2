"""A factored tensor as an op sees it: strides over the dense memory that it stands for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from batchrules.factored import places
from batchrules.factored.form import Form, Stored
from batchrules.factored.terms import Unfit


@dataclass(frozen=True, eq=False)
class View:
    stored: Stored
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, form: Form, dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
        """In memory of its own, where the dims lie in ``order``, outermost first."""
        order = range(len(form.shape)) if order is None else order
        return cls(form.stored(order), form.shape, _strides(form.shape, order), 0, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.stored.matrix.device

    def form(self, shape: Sequence[int] | None = None) -> Form:
        """Broadcast to ``shape``, if one is given."""
        if shape is None:
            return self.stored.seen_by(self.shape, self.strides, self.offset)
        extra = len(shape) - self.ndim
        own = zip(self.shape, self.strides, strict=True)
        strides = (0,) * extra + tuple(0 if size == 1 else stride for size, stride in own)
        return self.stored.seen_by(shape, strides, self.offset)

    def is_same(self, other: View) -> bool:
        mine, theirs = ((view.shape, view.strides, view.offset) for view in (self, other))
        return self.stored is other.stored and mine == theirs

    def permute(self, dims: Sequence[int]) -> View:
        shape, strides = (tuple(values[d] for d in dims) for values in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def unsqueeze(self, dim: int) -> View:
        shape, strides = ((*each[:dim], 1, *each[dim:]) for each in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def reshape(self, shape: Sequence[int]) -> View:
        """Only for a contiguous view."""
        assert math.prod(shape) == math.prod(self.shape)
        strides = _strides(shape, range(len(shape)))
        return dataclasses.replace(self, shape=tuple(shape), strides=strides)

    def dense(self) -> Tensor:
        """A copy, laid out as ``clone`` would."""
        order = memory_order(self)
        values = self.permute(order).form().dense(self.dtype).contiguous()
        return values.as_strided(self.shape, _strides(self.shape, order))


Operand = View | Tensor | float


def memory_order(x: View | Tensor) -> list[int]:
    """The dims, outermost first. One that takes no memory stays where it is."""
    strides = x.strides if isinstance(x, View) else x.stride()
    movable = [dim for dim, size in enumerate(x.shape) if size > 1 and strides[dim]]
    moved = dict(zip(movable, sorted(movable, key=lambda dim: -strides[dim]), strict=True))
    return [moved.get(dim, dim) for dim in range(x.ndim)]


def wrap_dim(dim: int, ndim: int) -> int:
    """Like every bad argument, a dim out of range is left to the dense op to refuse."""
    if not -ndim <= dim < ndim:
        raise Unfit
    return dim % ndim


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    modes = dict(zip(order, places.contiguous([shape[dim] for dim in order]), strict=True))
    return tuple(modes[dim][1] for dim in range(len(shape)))
