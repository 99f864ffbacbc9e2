"""The table from ops to their functions, and what those functions ask of their operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from batchrules._torch.dispatcher import OpOverload
from batchrules.factored.form import Form
from batchrules.factored.matrix import Matrix
from batchrules.factored.terms import Unfit
from batchrules.factored.view import Operand, View

_F = TypeVar("_F", bound=Callable[..., Any])
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

FUNCTIONS: dict[OpOverload, Callable[..., Any]] = {}


def serves(*ops: OpOverload) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        FUNCTIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise Unfit


def factored(operand: object) -> View:
    if not isinstance(operand, View):
        raise Unfit
    return operand


def first_view(operands: Sequence[Operand]) -> View:
    """Of operands that can meet in one op."""
    view = factored(next((x for x in operands if isinstance(x, View)), None))
    for x in operands:
        if isinstance(x, View):
            require(x.device == view.device)
        elif isinstance(x, Tensor):
            require(x.layout == torch.strided and not x.is_nested)
            require(x.device == view.device or (x.is_cpu and not x.ndim))
    return view


def real(dtype: torch.dtype) -> torch.dtype:
    require(dtype in _DTYPES)
    return dtype


def promoted(a: Operand, b: Operand) -> torch.dtype:
    x, y = (_stand_in(v.dtype, v.ndim > 0) if isinstance(v, View) else v for v in (a, b))
    return real(torch.result_type(x, y))


def broadcast(*operands: Operand) -> tuple[int, ...]:
    shapes = [x.shape for x in operands if isinstance(x, View | Tensor)]
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            require(size == 1 or result[dim] in (1, size))
            result[dim] = result[dim] if size == 1 else size
    return tuple(result)


def form_in(view: View, dtype: torch.dtype, shape: Sequence[int] | None = None) -> Form:
    """The view's form, computing precisely enough for a result of ``dtype``."""
    form = view.form(shape)
    if dtype == torch.float64 != view.dtype:
        return form.holding(form.matrix.map(lambda stack: stack.widened()))
    return form


def as_tensor(operand: Operand, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A dense operand or a number, in the precision in which a kernel for ``dtype`` has it."""
    require(not isinstance(operand, View))
    return torch.as_tensor(operand, dtype=torch.promote_types(dtype, torch.float32), device=device)


def is_finite(tensor: Tensor) -> bool:
    """An infinity makes NaN of the entries that are zero, which the factors cannot tell."""
    return math.isfinite(tensor.sum().item())


def matrix_of(operand: Operand, like: Form, dtype: torch.dtype) -> Matrix:
    """Another operand in the arrangement of ``like``. A dense one must be the same for all
    samples, or for all entries."""
    if isinstance(operand, View):
        form = form_in(operand, dtype, like.shape)
        require(form.axes == like.axes)
        return form.matrix
    tensor = as_tensor(operand, like.matrix.device, dtype)
    if tensor.numel() == 1 and not tensor.any():
        return like.matrix._replace(blocks=())
    if not like.is_shared(tensor):
        amounts = like.per_sample(tensor)
        if amounts is None or not is_finite(amounts):
            raise Unfit
        scale = amounts.to(torch.float64, copy=True)
        return matrix_of(1, like, dtype).map(lambda stack: stack.scaled(scale))
    rows = like.rows_of(tensor)
    require(is_finite(rows[0]))
    return like.matrix.cut_alike(rows)


def laid_out(form: Form, dtype: torch.dtype, *operands: Operand) -> View:
    """An entrywise result, with its memory in the order that the dense op would choose."""
    ndim = len(form.shape)
    layouts = [_steps(x, ndim) for x in operands if isinstance(x, View | Tensor) and x.ndim]

    def is_outside(dim: int, other: int) -> bool | None:
        """The first operand that spans both dims decides."""
        spanning = (s for s in layouts if s[dim] and s[other] and s[dim] != s[other])
        return next((steps[dim] > steps[other] for steps in spanning), None)

    inner_first = list(reversed(range(ndim)))
    for end in range(1, ndim):
        at = end
        for before in reversed(range(end)):
            verdict = is_outside(inner_first[before], inner_first[at])
            if verdict:
                inner_first[before], inner_first[at] = inner_first[at], inner_first[before]
                at = before
            elif verdict is not None:
                break
    return View.of(form, dtype, inner_first[::-1])


def _steps(x: View | Tensor, ndim: int) -> list[int]:
    """Its strides as it is broadcast, with zero for each dim of size 1."""
    strides = x.strides if isinstance(x, View) else x.stride()
    own = (stride if size > 1 else 0 for size, stride in zip(x.shape, strides, strict=True))
    return [0] * (ndim - x.ndim) + [*own]


@functools.cache
def _stand_in(dtype: torch.dtype, has_dims: bool) -> Tensor:
    return torch.empty((0,) if has_dims else (), dtype=dtype, device="cpu")
