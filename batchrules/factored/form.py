"""A tensor's value as a matrix of samples by entries, and which of its dims run over which."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules.factored import places
from batchrules.factored.matrix import Matrix
from batchrules.factored.places import Mode, Modes
from batchrules.factored.terms import Unfit


class Axis(NamedTuple):
    """A dim, or a part of one that a reshape merged. No axis has size 1."""

    dim: int
    size: int
    over_samples: bool


# A view's axes, its rows and the first of them, its columns and the first of those.
_Location = tuple[tuple[Axis, ...], Modes, int, Modes, int]


class Form(NamedTuple):
    """The matrix's rows count through the axes over samples, and its columns through the rest."""

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    matrix: Matrix

    @property
    def sample_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.over_samples]

    @property
    def entry_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.over_samples]

    def holding(self, matrix: Matrix) -> Form:
        return Form(self.shape, self.axes, matrix)

    def matrix_by(self, order: Sequence[int]) -> Matrix:
        """The matrix that counts through the axes in this order."""
        strides: dict[int, Mode] = {}
        for over_samples in (True, False):
            own = [i for i, axis in enumerate(self.axes) if axis.over_samples == over_samples]
            strides |= dict(
                zip(own, places.contiguous([self.axes[i].size for i in own]), strict=True)
            )
        rows = tuple(strides[i] for i in order if self.axes[i].over_samples)
        columns = tuple(strides[i] for i in order if not self.axes[i].over_samples)
        return self.matrix.viewed(rows, 0, columns, 0)

    def matrix_with_last(self, dims: Container[int]) -> Matrix:
        return self.matrix_by(sorted(range(len(self.axes)), key=lambda i: self.axes[i].dim in dims))

    def stored(self, dims: Sequence[int]) -> Stored:
        """As it would lie in memory with these dims outermost first."""
        order = sorted(range(len(self.axes)), key=lambda i: dims.index(self.axes[i].dim))
        samples = [at for at, i in enumerate(order) if self.axes[i].over_samples]
        if samples and samples[-1] - samples[0] >= len(samples):
            raise Unfit
        after = order[samples[-1] + 1 :] if samples else order
        matrix = self.matrix if order == sorted(order) else self.matrix_by(order)
        return Stored(matrix, math.prod(self.axes[i].size for i in after))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return unsorted(self.matrix.dense(dtype), self.axes).reshape(self.shape)

    def per_sample(self, tensor: Tensor) -> Tensor | None:
        """One number per row, if the tensor broadcasts along the entries."""
        values, count = self._sorted(tensor), len(self.sample_axes)
        if any(values.stride()[count:]):
            return None
        return values.as_strided(values.shape[:count], values.stride()[:count]).reshape(-1)

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether the tensor broadcasts along the samples."""
        return not any(self._sorted(tensor).stride()[: len(self.sample_axes)])

    def rows_of(self, tensor: Tensor) -> Tensor:
        """A dense tensor in the matrix's arrangement."""
        values, (height, width, *_) = self._sorted(tensor), self.matrix
        if self.is_shared(tensor):
            return values[(0,) * len(self.sample_axes)].reshape(width).expand(height, width)
        return values.reshape(height, width)

    def _sorted(self, tensor: Tensor) -> Tensor:
        return by_axes(tensor.expand(self.shape), self.axes)


class Stored(NamedTuple):
    """The content of a tensor's memory: each row is in runs of ``run`` entries, and the samples
    take turns. With the samples outermost, a run is a whole row."""

    matrix: Matrix
    run: int

    @property
    def size(self) -> int:
        return self.matrix.height * self.matrix.width

    def dense(self, dtype: torch.dtype) -> Tensor:
        rows = self.matrix.dense(dtype)
        return rows.view(len(rows), -1, self.run).transpose(0, 1).flatten()

    def seen_by(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> Form:
        axes, *view = self.locate(shape, strides, offset)
        return Form(tuple(shape), axes, self.matrix.viewed(*view))  # type: ignore[arg-type]

    def locate(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> _Location:
        return _locate(self.run, self.matrix.height, tuple(shape), tuple(strides), offset)


@functools.lru_cache(maxsize=1024)
def _locate(
    run: int, count: int, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> _Location:
    turn = run * count
    bounds = (turn, run) if count > 1 else ()
    axes: list[Axis] = []
    rows: list[Mode] = []
    columns: list[Mode] = []
    outer, rest = divmod(offset, turn)
    row, inner = divmod(rest, run)
    last_inner = inner
    for dim, mode in enumerate(zip(shape, strides, strict=True)):
        if mode[0] == 0:
            raise Unfit
        for size, stride in places.split(mode, bounds) if mode[0] > 1 else ():
            over_samples = stride == 0 or run <= stride < turn
            if stride >= run and stride % (run if over_samples else turn):
                raise Unfit
            if over_samples:
                rows.append((size, stride // run))
            else:
                columns.append((size, stride if stride < run else stride // count))
                last_inner += (size - 1) * stride if stride < run else 0
            axes.append(Axis(dim, size, over_samples))
    if last_inner >= run or row + places.reach(rows) >= count:
        raise Unfit
    return tuple(axes), tuple(rows), row, tuple(columns), outer * run + inner


def axes_of(shape: Sequence[int], sample_dims: int) -> tuple[Axis, ...]:
    """For a tensor whose first dims run over the samples."""
    return tuple(Axis(dim, size, dim < sample_dims) for dim, size in enumerate(shape) if size != 1)


def by_axes(tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
    """A view with one dim per axis, those over samples first."""
    return tensor.view([axis.size for axis in axes]).permute(_samples_first(axes))


def unsorted(values: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Undo ``by_axes``, but for merging the axes of each dim."""
    order = _samples_first(axes)
    values = values.reshape([axes[i].size for i in order])
    return values.permute([order.index(i) for i in range(len(axes))])


def _samples_first(axes: Sequence[Axis]) -> list[int]:
    return sorted(range(len(axes)), key=lambda i: not axes[i].over_samples)
