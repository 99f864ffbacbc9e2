"""Cumulative sums and products. PyTorch's rule for the out-of-place ``cumsum`` is right.

The quick formulas for ``cumprod``'s derivatives divide by the input. Under a transform, PyTorch
avoids that in the backward by a loop that takes quadratic time, and in forward mode by a formula
whose own gradient is NaN at a zero. Here they divide where that is accurate, and otherwise only
multiply, in a logarithmic number of steps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, aten, outside_transforms, peel

family = Family("scan")


@family.rule(aten.cumsum_, aten.cumprod_, with_op=True)
def scan_in_place(op: OpOverload, x: Batched, dim: int, *, dtype: torch.dtype | None) -> None:
    op(x.move(ndim=1), x.physical_dim(dim), dtype=dtype)


@family.rewrite(aten.cumprod_backward)
def cumprod_backward(grad: Tensor, x: Tensor, dim: int, products: Tensor) -> Tensor:
    if x.numel() <= 1 or x.size(dim) == 1:
        return grad
    is_second_order = ask.backward_is_differentiated(x) or ask.plain_autograd_records(x)
    if _can_divide_by(x, is_second_order):
        return (grad * products.conj()).flip(dim).cumsum(dim).flip(dim) / x.conj()
    # The gradient is the product before each element, times sums[i] = grad[i] + x[i+1] sums[i+1].
    sums, factors = grad, _shift(x.conj(), dim, -1, fill=0)
    for step in _doubling_steps(x.size(dim)):
        sums = torch.addcmul(sums, factors, _shift(sums, dim, -step, fill=0))
        if 2 * step < x.size(dim):
            factors = factors * _shift(factors, dim, -step, fill=0)
    return _shift(products.conj(), dim, 1, fill=1) * sums


@family.rewrite(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None) -> Tensor:
    if not _has_fragile_tangent(x):
        return NotImplemented
    products = x.to(dtype or x.dtype, copy=True)
    for step in _doubling_steps(torch.atleast_1d(x).size(dim)):
        products = products * _shift(products, dim, step, fill=1)
    return products


@family.rewrite(aten.cumprod_.default)
def cumprod_in_place(x: Tensor, dim: int, *, dtype: torch.dtype | None) -> Tensor:
    if dtype not in (None, x.dtype) or not _has_fragile_tangent(x):
        return NotImplemented
    return x.copy_(x.cumprod(dim))


def _has_fragile_tangent(x: Tensor) -> bool:
    """Whether PyTorch's forward-mode formula would be differentiated where it is not accurate."""
    return (
        ask.tangent_is_differentiated(x)
        and (x.is_floating_point() or x.is_complex())
        and not _can_divide_by(x, is_second_order=True)
    )


def _can_divide_by(x: Tensor, is_second_order: bool) -> bool:
    """Differentiating the quotient cancels terms of size 1 / x; allow a third of the digits."""
    too_small = torch.finfo(x.dtype).eps ** (1 / 3) if is_second_order else 0
    if "Functionalize" in ask.transforms() or not ask.has_values(x):
        return False
    *_, slices = peel(x)
    with outside_transforms():
        return not (slices.detach().abs() <= too_small).any()


def _doubling_steps(length: int) -> list[int]:
    steps = [1]
    while steps[-1] < length:
        steps.append(2 * steps[-1])
    return steps[:-1]


def _shift(x: Tensor, dim: int, by: int, *, fill: int) -> Tensor:
    """Like ``roll``, but what comes in is ``fill``."""
    later_dims = x.dim() - 1 - dim % x.dim()
    return F.pad(x, (0, 0) * later_dims + (by, -by), value=fill)
