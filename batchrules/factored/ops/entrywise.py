"""Copies, casts, scaling, sums and products of gradients, and choices between them by sample."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from batchrules.core.ops import aten
from batchrules.factored import algebra
from batchrules.factored.form import Form
from batchrules.factored.matrix import Matrix, zipped
from batchrules.factored.ops import table
from batchrules.factored.ops.table import require, serves
from batchrules.factored.terms import Unfit
from batchrules.factored.view import Operand, View, memory_order


@serves(aten.clone.default, aten._to_copy.default)
def copy(
    x: View,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> View:
    x = table.factored(x)
    require(layout in (None, torch.strided) and device in (None, x.device) and not pin_memory)
    dtype = table.real(dtype or x.dtype)
    form = table.form_in(x, dtype)
    if memory_format == torch.contiguous_format:
        return View.of(form, dtype)
    require(memory_format in (None, torch.preserve_format))
    return table.laid_out(form, dtype, x)


@serves(aten.mul.Tensor, aten.mul.Scalar)
def mul(a: Operand, b: Operand) -> View:
    x = table.first_view((a, b))
    other, dtype = b if x is a else a, table.promoted(a, b)
    form = table.form_in(x, dtype, table.broadcast(a, b))
    if isinstance(other, View) and other.is_same(x):
        matrix = squared(form.matrix)
    elif not isinstance(other, View) and (scale := scale_of(form, other, dtype)) is not None:
        matrix = scaled(form.matrix, scale)
    else:
        matrix = zipped(algebra.multiply, form.matrix, table.matrix_of(other, form, dtype))
    return table.laid_out(form.holding(matrix), dtype, a, b)


@serves(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(a: View, b: Operand, *, rounding_mode: str | None = None) -> View:
    require(rounding_mode is None and table.first_view((a, b)) is a)
    dtype = table.promoted(a, b)
    form = table.form_in(a, dtype, table.broadcast(a, b))
    divisor = table.as_tensor(b, a.device, dtype)
    if (scale := scale_of(form, divisor, dtype, inverse=True)) is not None:
        matrix = scaled(form.matrix, scale)
    else:
        require(form.is_shared(divisor))
        inverse = table.matrix_of(divisor.reciprocal(), form, dtype)
        matrix = zipped(algebra.multiply, form.matrix, inverse)
    return table.laid_out(form.holding(matrix), dtype, a, b)


@serves(aten.neg.default)
def neg(x: View) -> View:
    return mul(x, -1)


@serves(aten.add.Tensor, aten.add.Scalar)
def add(a: Operand, b: Operand, alpha: Any = 1) -> View:
    require(type(alpha) in (int, float))
    x, dtype = table.first_view((a, b)), table.promoted(a, b)
    form = table.form_in(x, dtype, table.broadcast(a, b))
    first, second = (form.matrix if v is x else table.matrix_of(v, form, dtype) for v in (a, b))
    if alpha != 1:
        scale = scale_of(form, alpha, dtype)
        assert scale is not None
        second = scaled(second, scale)
    if first.blocks and second.blocks:
        matrix = zipped(algebra.add, first, second)
    else:  # Python's sum starts from 0.
        matrix = first if first.blocks else second
    return table.laid_out(form.holding(matrix), dtype, a, b)


@serves(aten.sub.Tensor, aten.sub.Scalar)
def sub(a: Operand, b: Operand, alpha: Any = 1) -> View:
    require(type(alpha) in (int, float))
    require(not any(isinstance(x, bool) or getattr(x, "dtype", 0) == torch.bool for x in (a, b)))
    return add(a, b, -alpha)


@serves(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(a: Operand, b: Operand, alpha: Any = 1) -> View:
    return sub(b, a, alpha)


@serves(aten.pow.Tensor_Scalar)
def power(x: View, exponent: Any) -> View:
    require(type(exponent) in (int, float) and exponent in (1, 2))
    return mul(x, x) if exponent == 2 else copy(x)


@serves(aten.abs.default)
def absolute(x: View) -> View:
    form = table.factored(x).form()
    return table.laid_out(form.holding(form.matrix.map(algebra.absolute)), x.dtype, x)


@serves(aten.nan_to_num.default)
def nan_to_num(x: View, *replacements: float | None) -> View:
    require(_is_finite(x))
    return copy(x)


@serves(aten.isnan.default, aten.isinf.default)
def is_nan_or_infinite(x: View) -> Tensor:
    require(_is_finite(x))
    return _mask_like(x, False)


@serves(aten.eq.Tensor)
def equals_itself(a: View, b: Operand) -> Tensor:
    """This and the next are how ``isfinite`` arrives."""
    require(isinstance(b, View) and table.factored(a).is_same(b) and _is_finite(a))
    return _mask_like(a, True)


@serves(aten.ne.Scalar)
def differs_from_infinity(x: View, value: Any) -> Tensor:
    require(value == math.inf and _is_finite(x))
    return _mask_like(x, True)


def _is_finite(x: View) -> bool:
    """No entry is larger than its sample's norm."""
    squares = table.factored(x).form().matrix.total(lambda stack: stack.squares())
    return bool(squares.max().sqrt() < torch.finfo(x.dtype).max)


def _mask_like(x: View, value: bool) -> Tensor:
    mask = torch.empty_permuted(x.shape, memory_order(x), dtype=torch.bool, device=x.device)
    return mask.fill_(value)


@serves(aten.where.self)
def where(condition: Tensor, a: Operand, b: Operand) -> View:
    require(isinstance(condition, Tensor) and condition.dtype == torch.bool)
    x, dtype = table.first_view((condition, a, b)), table.promoted(a, b)
    form = table.form_in(x, dtype, table.broadcast(condition, a, b))
    mask = form.per_sample(condition.to(x.device))
    if mask is None:
        raise Unfit
    sides = (form.matrix if v is x else table.matrix_of(v, form, dtype) for v in (a, b))
    matrix = zipped(functools.partial(algebra.chosen, mask), *sides)
    return table.laid_out(form.holding(matrix), dtype, condition, a, b)


@serves(aten.masked_fill.Scalar)
def masked_fill(x: View, mask: Tensor, value: Any) -> View:
    require(value == 0)
    return copy(where(mask, 0, table.factored(x)), memory_format=torch.contiguous_format)


def scale_of(
    form: Form, operand: Operand, dtype: torch.dtype, inverse: bool = False
) -> Tensor | None:
    """A float64 copy of an operand that has one number per sample. None for any other."""
    tensor = table.as_tensor(operand, form.matrix.device, dtype)
    scale = form.per_sample(tensor)
    if scale is None:
        return None
    scale = scale.double().reciprocal() if inverse else scale.to(torch.float64, copy=True)
    require(table.is_finite(scale.to(tensor.dtype)))
    return scale


def scaled(matrix: Matrix, scale: Tensor) -> Matrix:
    return matrix.map(lambda stack: stack.scaled(scale))


def squared(matrix: Matrix) -> Matrix:
    return matrix.map(lambda stack: algebra.multiply(stack, stack))
