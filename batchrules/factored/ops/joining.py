"""Joining gradients along the samples or the entries, and picking or replacing samples."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules.core.ops import aten
from batchrules.factored import algebra, places
from batchrules.factored.form import Axis, Form, axes_of
from batchrules.factored.matrix import Block, Matrix, zipped
from batchrules.factored.ops import table
from batchrules.factored.ops.table import require, serves
from batchrules.factored.places import Window
from batchrules.factored.terms import Unfit
from batchrules.factored.view import View, memory_order, wrap_dim

Piece = View | Tensor


@serves(aten.cat.default)
def cat(pieces: Sequence[Piece], dim: int = 0) -> View:
    first = table.first_view(pieces)
    dim = wrap_dim(dim, first.ndim)
    dtype = table.real(functools.reduce(torch.promote_types, (x.dtype for x in pieces)))
    pieces = [x for x in pieces if x.shape != (0,)]
    require(all(_resized(x.shape, dim, 1) == _resized(first.shape, dim, 1) for x in pieces))
    require(all(x.ndim == first.ndim for x in pieces) and not all(map(_is_channels_last, pieces)))
    pieces = [x for x in pieces if x.shape[dim]]
    forms = {i: table.form_in(x, dtype) for i, x in enumerate(pieces) if isinstance(x, View)}
    require(forms)
    like = next(iter(forms.values()))
    kinds = {axis.over_samples for form in forms.values() for axis in form.axes if axis.dim == dim}
    require(len(kinds) <= 1)
    over_samples = kinds.pop() if kinds else all(axis.dim > dim for axis in like.entry_axes)

    matrices = []
    for i, piece in enumerate(pieces):
        own = _blank(like, dim, piece.shape[dim], over_samples)
        if isinstance(piece, View):
            require(forms[i].axes == own.axes)
            matrices.append(forms[i].matrix)
        else:
            rows = own.rows_of(table.as_tensor(piece, first.device, dtype))
            matrices.append(like.matrix.cut_alike(rows) if over_samples else Matrix.holding(rows))
    sizes = [piece.shape[dim] for piece in pieces]
    whole = _blank(like, dim, sum(sizes), over_samples)
    if len(pieces) == 1:
        return View.of(whole.holding(matrices[0]), dtype)
    if over_samples:
        at = sum(axis.dim < dim for axis in whole.sample_axes)
        numbers = _numbers(whole).view([axis.size for axis in whole.sample_axes])
        rows_of = [part.flatten() for part in numbers.split_with_sizes(sizes, at)]
        height = whole.matrix.height
        matrix = zipped(lambda *stacks: algebra.joined(stacks, rows_of), *matrices, height=height)
    else:
        parts = zip(matrices, sizes, itertools.accumulate(sizes, initial=0), strict=False)
        blocks = (_placed(whole, dim, *part) for part in parts)
        matrix = whole.matrix._replace(blocks=sum(blocks, ()))
    return View.of(whole.holding(matrix), dtype)


@serves(aten.stack.default)
def stack(pieces: Sequence[Piece], dim: int = 0) -> View:
    require(all(x.shape == pieces[0].shape for x in pieces))
    dim = wrap_dim(dim, pieces[0].ndim + 1)
    return cat([x.unsqueeze(dim) for x in pieces], dim)


@serves(aten.slice_backward.default)
def slice_backward(
    grad: View, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> View:
    """The gradient of a weight of which a layer used a part."""
    form, dim = table.factored(grad).form(), wrap_dim(dim, len(shape))
    require(step == 1 and all(axis.dim != dim for axis in form.sample_axes))
    part = range(shape[dim])[start:end]
    require(form.shape == _resized(shape, dim, len(part)))
    whole = _blank(form, dim, shape[dim], over_samples=False)
    blocks = form.matrix.blocks
    if shape[dim] > 1:
        blocks = _placed(whole, dim, form.matrix, len(part), part.start)
    return View.of(whole.holding(whole.matrix._replace(blocks=blocks)), grad.dtype)


@serves(aten.select_backward.default)
def select_backward(grad: View, shape: Sequence[int], dim: int, index: int) -> View:
    dim = wrap_dim(dim, len(shape))
    index = wrap_dim(index, shape[dim])
    return slice_backward(grad.unsqueeze(dim), shape, dim, index, index + 1, 1)


@serves(aten.index_select.default)
def index_select(x: View, dim: int, index: Tensor) -> View:
    form, dim = table.factored(x).form(), wrap_dim(dim, x.ndim)
    require(isinstance(index, Tensor) and index.numel())
    require(all(axis.dim != dim for axis in form.entry_axes))
    before = math.prod(axis.size for axis in form.sample_axes if axis.dim < dim)
    rows = _numbers(form).view(before, x.shape[dim], -1)
    rows = rows.index_select(1, index) if before > 1 else rows[0].index_select(0, index)
    result = _blank(form, dim, index.numel(), over_samples=True)
    return View.of(result.holding(form.matrix.take(rows.flatten())), x.dtype)


@serves(aten.index.Tensor)
def index(x: View, indices: Sequence[Tensor | None]) -> View:
    form, taken = _indexed(x, indices)
    # As in the dense op, the dims of a sample keep their order in memory.
    ndim, lead = len(taken.form.shape), _leading_dims(form)
    own = [dim + ndim - x.ndim for dim in memory_order(x) if dim >= lead]
    order = [*range(ndim - len(own)), *own]
    return View.of(taken.form.holding(form.matrix.take(taken.rows)), x.dtype, order)


@serves(aten.index_put.default, aten._index_put_impl.default)
def index_put(
    x: View, indices: Sequence[Tensor | None], values: Piece, accumulate: bool = False, *_: bool
) -> View:
    form, taken = _indexed(x, indices)
    table.first_view((x, values))
    require(not accumulate and values.dtype == x.dtype)
    like = taken.form.holding(form.matrix._replace(height=len(taken.rows)))
    require(table.broadcast(torch.empty(like.shape, device="meta"), values) == like.shape)
    matrix = replaced(form.matrix, taken.rows, table.matrix_of(values, like, x.dtype))
    return table.laid_out(form.holding(matrix), x.dtype, x)


def replaced(matrix: Matrix, rows: Tensor, new: Matrix) -> Matrix:
    """With the samples of ``new`` in the place of those numbered ``rows``."""
    stays = torch.ones(matrix.height, dtype=torch.bool, device=matrix.device)
    (others,) = stays.index_fill_(0, rows, False).nonzero(as_tuple=True)
    require(len(others) + len(rows) == matrix.height)  # No sample is written twice.
    if not len(others):
        return new.take(rows.argsort())
    return zipped(
        lambda *stacks: algebra.joined(stacks, (others, rows)),
        *(matrix.take(others), new),
        height=matrix.height,
    )


class _Taken(NamedTuple):
    rows: Tensor
    form: Form


def _indexed(x: View, indices: Sequence[Tensor | None]) -> tuple[Form, _Taken]:
    """For indices into leading dims that run over the samples."""
    form = table.factored(x).form()
    lead = _leading_dims(form)
    require(all(axis.dim < lead for axis in form.sample_axes))
    require(not any(isinstance(index, View) for index in indices))
    try:
        rows = aten.index.Tensor(_numbers(form).view(x.shape[:lead]), indices)
    except IndexError:  # The indices reach the entries, or else are wrong.
        raise Unfit from None
    require(rows.numel())
    shape = (*rows.shape, *x.shape[lead:])
    return form, _Taken(rows.flatten(), Form(shape, axes_of(shape, rows.ndim), form.matrix))


def _leading_dims(form: Form) -> int:
    return min((axis.dim for axis in form.entry_axes), default=len(form.shape))


def _numbers(form: Form) -> Tensor:
    return torch.arange(form.matrix.height, device=form.matrix.device)


def _resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _blank(like: Form, dim: int, size: int, over_samples: bool) -> Form:
    """A form of zeros that differs from ``like`` in one dim."""
    own = [Axis(dim, size, over_samples)] if size > 1 else []
    axes = sorted([*(axis for axis in like.axes if axis.dim != dim), *own], key=lambda a: a.dim)
    height = math.prod(axis.size for axis in axes if axis.over_samples)
    width = math.prod(axis.size for axis in axes if not axis.over_samples)
    matrix = Matrix(height, width, (), like.matrix.device)
    return Form(_resized(like.shape, dim, size), tuple(axes), matrix)


def _placed(whole: Form, dim: int, part: Matrix, size: int, start: int) -> tuple[Block, ...]:
    """The blocks of a part that has ``size`` entries from ``start`` along a dim of the whole."""
    axes = whole.entry_axes
    old = places.contiguous([size if axis.dim == dim else axis.size for axis in axes])
    new = [stride for _, stride in places.contiguous([axis.size for axis in axes])]
    windows = [Window(stride, 0, n, to) for (n, stride), to in zip(old, new, strict=True) if n > 1]
    offset = start * new[[axis.dim for axis in axes].index(dim)]
    return part.moved(windows or [Window(1, 0, 1, 0)], whole.matrix.width, offset).blocks


def _is_channels_last(x: Piece) -> bool:
    """``cat`` keeps that layout, in which no weight's entries lie together."""
    order = [dim for dim in memory_order(x) if x.shape[dim] > 1]
    wanted = [dim for dim in (0, *range(2, x.ndim), 1) if x.ndim in (4, 5) and x.shape[dim] > 1]
    return order == wanted != sorted(wanted)
