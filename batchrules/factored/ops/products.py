"""Matrix products: weighted sums of samples, projections, Gram matrices and changes of basis."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchrules.core.ops import aten
from batchrules.factored import algebra
from batchrules.factored.form import Axis, Form
from batchrules.factored.matrix import Block, Matrix, aligned
from batchrules.factored.ops import entrywise, reductions, table
from batchrules.factored.ops.table import require, serves
from batchrules.factored.places import Place
from batchrules.factored.terms import Unfit
from batchrules.factored.view import View

Factor = View | Tensor
_SWAPPED = (0, 2, 1)


@serves(aten.bmm.default)
def bmm(a: Factor, b: Factor) -> Factor:
    table.first_view((a, b))
    require(a.ndim == b.ndim == 3 and a.dtype == b.dtype and 0 not in (*a.shape, *b.shape))
    require((a.shape[0], a.shape[2]) == b.shape[:2])
    if isinstance(a, View) and isinstance(b, View):
        b = b.permute(_SWAPPED)
        if a.shape[1] == b.shape[1] == 1:  # What is summed may be the samples, too.
            return reductions.total(entrywise.mul(a, b), [2], keepdim=True)
        return _inner_products(a, b)
    if isinstance(a, View):
        result = _with_dense(b.permute(_SWAPPED), a.permute(_SWAPPED), _SWAPPED).permute(_SWAPPED)
    else:
        result = _with_dense(a, b, (0, 1, 2))
    return result.contiguous() if isinstance(result, Tensor) else result


@serves(aten.mm.default)
def mm(a: Factor, b: Factor) -> Factor:
    require(a.ndim == b.ndim == 2)
    return bmm(a.unsqueeze(0), b.unsqueeze(0)).reshape((a.shape[0], b.shape[1]))


@serves(aten.mv.default)
def mv(a: Factor, b: Factor) -> Factor:
    require(b.ndim == 1)
    return mm(a, b.unsqueeze(1)).reshape(a.shape[:1])


@serves(aten.dot.default, aten.vdot.default)
def dot(a: Factor, b: Factor) -> Factor:
    require(a.ndim == 1)
    return mv(a.unsqueeze(0), b).reshape(())


def _with_addend(multiply: Callable[[Factor, Factor], Factor]) -> Callable[..., Tensor]:
    def function(addend: Tensor, a: Factor, b: Factor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        require(isinstance(addend, Tensor) and addend.dtype == a.dtype and alpha)
        require(type(alpha) in (int, float) and type(beta) in (int, float))
        product = multiply(a, b)
        if not isinstance(product, Tensor) or table.broadcast(product, addend) != product.shape:
            raise Unfit
        return product.mul_(alpha).add_(addend, alpha=beta) if beta else product.mul_(alpha)

    return function


addmm = serves(aten.addmm.default)(_with_addend(mm))
addmv = serves(aten.addmv.default)(_with_addend(mv))
baddbmm = serves(aten.baddbmm.default)(_with_addend(bmm))


def _with_dense(a: Any, b: Any, order: tuple[int, ...]) -> Factor:
    """A dense (P, I, K) times a factored (P, K, J). A factored result lies in ``order``."""
    (count, height, _), width = a.shape, b.shape[2]
    form, shape = b.form(), (count, height, width)
    summed = [axis for axis in form.axes if axis.dim == 1]
    is_shared = count == 1 or a.stride(0) == 0
    if is_shared and summed == form.entry_axes:
        return form.matrix.project(a[0]).view(count, width, height).mT.to(b.dtype)
    if count == 1 and summed == form.sample_axes:
        require(table.is_finite(a))
        return form.matrix.combine(a[0].double(), b.dtype).view(shape)
    if is_shared and summed and summed == form.entry_axes[:1]:
        return View.of(_in_new_basis(form, a[0], shape), b.dtype, order)
    require(height == 1)
    return reductions.total(entrywise.mul(b, a.mT), [1], keepdim=True)


def _in_new_basis(form: Form, basis: Tensor, shape: tuple[int, ...]) -> Form:
    """The product along one side of a weight needs only that side's factor."""
    size, length = basis.shape
    rest = form.matrix.width // length
    found = form.matrix.as_one((length, rest))
    if found is None or not table.is_finite(basis):
        raise Unfit
    stack, is_transposed = found
    place = Place.whole((1, size, rest))
    stack = algebra.mapped(stack, basis.mT, on_left=not is_transposed)
    block = Block(stack, place.transposed() if is_transposed else place)
    axes = (Axis(1, size, False) if axis.dim == 1 else axis for axis in form.axes)
    matrix = Matrix(stack.count, size * rest, (block,), stack.device)
    return Form(shape, tuple(axis for axis in axes if axis.size > 1), matrix)


def _inner_products(a: View, b: View) -> Tensor:
    """Of (P, I, K) and (P, J, K), where K runs through all of a sample's entries."""
    forms = [a.form()] * 2 if a.is_same(b) else [a.form(), b.form()]
    first, second = ([axis for axis in form.axes if axis.dim != 1] for form in forms)
    require(first == second)
    require(all(axis.dim == 2 for form in forms for axis in form.entry_axes))
    # Samples that lie along K are more pairs, whose products are added up.
    pairs = math.prod(axis.size for axis in first if axis.over_samples)
    matrices = [form.matrix_with_last({1}) for form in forms]
    result = matrices[0].zeros(pairs, a.shape[1], b.shape[1])
    for _, (left, right) in aligned(matrices):
        result += algebra.inner(left, right, pairs)
    return torch.unflatten(result, 0, (a.shape[0], -1)).sum(1).to(a.dtype)
