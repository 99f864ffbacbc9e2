"""Sums, means, 2-norms and variances, over the samples, the entries or both."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules.core.ops import aten
from batchrules.factored import algebra
from batchrules.factored.form import Axis, Form, unsorted
from batchrules.factored.matrix import Matrix, zipped
from batchrules.factored.ops import entrywise, table
from batchrules.factored.ops.table import require, serves
from batchrules.factored.stacks import working_dtype
from batchrules.factored.terms import chunk_size
from batchrules.factored.view import View, wrap_dim

Dims = Sequence[int] | None


class _Reduction(NamedTuple):
    form: Form
    dims: set[int]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: View, dims: Dims, keepdim: bool, dtype: torch.dtype | None) -> _Reduction:
        dtype = table.real(dtype or table.factored(x).dtype)
        form = table.form_in(table.factored(x), dtype)
        gone = {wrap_dim(dim, x.ndim) for dim in dims or range(x.ndim)}
        require(not dims or len(gone) == len(dims))
        sizes = ((1 if d in gone else n, keepdim or d not in gone) for d, n in enumerate(x.shape))
        return cls(form, gone, tuple(size for size, stays in sizes if stays), dtype)

    @property
    def length(self) -> int:
        return math.prod(self.form.shape[dim] for dim in self.dims)

    def on(self, matrix: Matrix) -> _Reduction:
        return self._replace(form=self.form.holding(matrix))

    def takes_all(self, axes: Sequence[Axis]) -> bool:
        return all(axis.dim in self.dims for axis in axes)

    def takes_none(self, axes: Sequence[Axis]) -> bool:
        return not any(axis.dim in self.dims for axis in axes)

    def summed(self, values: Tensor, axes: Sequence[Axis]) -> Tensor:
        """Finish the sum, on dense values that run through ``axes``."""
        gone = [i for i, axis in enumerate(axes) if axis.dim in self.dims]
        values = unsorted(values, axes)
        return (values.sum(gone) if gone else values).reshape(self.shape)

    def result(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).contiguous()


@serves(aten.sum.default, aten.sum.dim_IntList)
def total(
    x: View, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> View | Tensor:
    return _sum(_Reduction.of(x, dims, keepdim, dtype), 1)


@serves(aten.mean.default, aten.mean.dim)
def mean(
    x: View, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> View | Tensor:
    job = _Reduction.of(x, dims, keepdim, dtype)
    return _sum(job, 1 / job.length)


def _two_norm(finish: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def norm(
        x: View, order: Any = 2, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Tensor:
        require(order is None or (type(order) in (int, float) and order == 2))
        job = _Reduction.of(x, dims, keepdim, dtype)
        require(torch.promote_types(x.dtype, job.dtype) == job.dtype)
        return job.result(finish(_squares(job)))

    return norm


serves(aten.linalg__powsum.default)(_two_norm(lambda squares: squares))
serves(
    aten.linalg_vector_norm.default,
    *(aten.norm.Scalar, aten.norm.ScalarOpt_dim),
    *(aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype),
)(_two_norm(torch.sqrt))


@serves(aten.var_mean.correction)
def var_mean(x: View, dims: Dims = None, **options: Any) -> tuple[Tensor, Tensor]:
    job, variance, average = _moments(x, dims, **options)
    return job.result(variance), job.result(average)


@serves(aten.std_mean.correction)
def std_mean(x: View, dims: Dims = None, **options: Any) -> tuple[Tensor, Tensor]:
    job, variance, average = _moments(x, dims, **options)
    return job.result(variance.sqrt_()), job.result(average)


serves(aten.var.correction)(lambda *args, **options: var_mean(*args, **options)[0])
serves(aten.std.correction)(lambda *args, **options: std_mean(*args, **options)[0])


def _moments(
    x: View, dims: Dims, correction: Any = None, keepdim: bool = False
) -> tuple[_Reduction, Tensor, Tensor]:
    """The variance and the mean of each entry, over the samples."""
    job = _Reduction.of(x, dims, keepdim, None)
    form, freedom = job.form, job.length - (1 if correction is None else correction)
    require(job.takes_all(form.sample_axes) and job.takes_none(form.entry_axes) and freedom > 0)
    matrix = form.matrix
    if x.dtype != torch.float64:
        # The squares may have a closed form, and float64 has the digits that the mean cancels.
        wide = job.on(matrix.map(lambda stack: stack.widened()))._replace(dtype=torch.float64)
        average = _dense_sum(wide, 1 / job.length)
        squares = _squares(wide).addcmul_(average, average, value=-job.length).clamp_(min=0)
    else:
        average = _dense_sum(job, 1 / job.length)
        opposite = matrix.cut_alike(average.neg().view(1, -1).expand(matrix.height, -1))
        squares = _squares(job.on(zipped(algebra.add, matrix, opposite)))
    return job, squares.div_(freedom), average


def _sum(job: _Reduction, factor: float) -> View | Tensor:
    form = job.form
    if job.takes_all(form.sample_axes) or not job.takes_none(form.entry_axes):
        return job.result(_dense_sum(job, factor))
    # Some of the samples are left, and each is a gradient at more positions.
    count = form.matrix.height // job.length
    matrix = form.matrix_with_last(job.dims).map(lambda stack: algebra.fold(stack, count), count)
    if factor != 1:
        matrix = entrywise.scaled(matrix, matrix.zeros(count) + factor)
    shape = tuple(1 if dim in job.dims else size for dim, size in enumerate(form.shape))
    kept = tuple(axis for axis in form.axes if axis.dim not in job.dims)
    return View.of(Form(shape, kept, matrix), job.dtype).reshape(job.shape)


def _dense_sum(job: _Reduction, factor: float = 1) -> Tensor:
    """In at least float32."""
    form, matrix, dtype = job.form, job.form.matrix, working_dtype(job.dtype)
    if job.takes_all(form.entry_axes):
        return job.summed(matrix.total(lambda stack: stack.totals()) * factor, form.sample_axes)
    if job.takes_all(form.sample_axes):
        weights = matrix.zeros(1, matrix.height) + factor
        return job.summed(matrix.combine(weights, dtype), form.entry_axes)
    sizes = [axis.size for axis in form.entry_axes]
    gone = [i for i, axis in enumerate(form.entry_axes) if axis.dim in job.dims]
    kept = [axis for axis in form.axes if axis.over_samples or axis.dim not in job.dims]
    values = _side_sums(matrix, sizes, gone)
    if values is None:
        step, parts = max(1, chunk_size(matrix.device) // matrix.width), []
        for start in range(0, matrix.height, step):
            count = min(step, matrix.height - start)
            part = matrix.rows(start, count).dense(dtype).view(count, *sizes)
            parts.append(part.sum([i + 1 for i in gone]) if gone else part)
        values = torch.cat(parts)
    return job.summed(values * factor, kept)


def _side_sums(matrix: Matrix, sizes: Sequence[int], gone: Sequence[int]) -> Tensor | None:
    """The sums of one weight's rows or of its columns, where that is what ``gone`` asks for."""
    count = math.prod(sizes[i] for i in gone)
    if not gone or gone[-1] - gone[0] >= len(gone):
        return None
    is_last = gone[-1] == len(sizes) - 1
    rest = matrix.width // count
    found = matrix.as_one((rest, count) if is_last else (count, rest))
    if found is None or not (is_last or gone[0] == 0):
        return None
    stack, is_transposed = found
    return algebra.side_sums(stack, of_rows=is_last != is_transposed)


def _squares(job: _Reduction) -> Tensor:
    form = job.form
    if job.takes_all(form.entry_axes):
        return job.summed(form.matrix.total(lambda stack: stack.squares()), form.sample_axes)
    return _dense_sum(job.on(entrywise.squared(form.matrix)))
