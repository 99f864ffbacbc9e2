"""Derivatives of a product with a constant sparse matrix, for the dense operand.

``grad`` and ``jvp`` wrap each operand of each op, and cannot wrap a compressed layout such as CSR.
No sparse layout has forward mode. So the product becomes a function that they do not look into.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    aten,
    forward_mode_enabled,
    only,
    outside_transforms,
    peel,
)
from batchrules.rules.sparse.products import LAYOUTS

family = Family("sparse")

_RANKS = {
    aten.mm.default: {(2, 2)},
    aten._sparse_mm.default: {(2, 2)},
    aten.mv.default: {(2, 1)},
    aten.matmul.default: {(2, 2), (2, 1), (1, 2)},
}


@dataclass(frozen=True)
class _Matrix:
    """A plain sparse tensor, where no transform finds it. Even transposing it has to wait."""

    tensor: Tensor
    is_transposed: bool

    def transpose(self) -> _Matrix:
        return _Matrix(self.tensor, not self.is_transposed)


class _Product(torch.autograd.Function):
    """``matrix @ x``. ``entries`` stands for the matrix, so that no derivative is lost unseen."""

    @staticmethod
    def forward(matrix: _Matrix, entries: Tensor | None, x: Tensor) -> Tensor:
        return torch.mm(matrix.tensor.t() if matrix.is_transposed else matrix.tensor, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.matrix, ctx.entries, _ = inputs
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if ctx.needs_input_grad[1]:
            _refuse_derivative()
        if grad is None:
            return None, None, None
        return None, None, _Product.apply(ctx.matrix.transpose(), ctx.entries, grad.conj()).conj()

    @staticmethod
    def jvp(ctx: Any, _: None, of_entries: Tensor | None, tangent: Tensor) -> Tensor:
        if of_entries is not None:
            _refuse_derivative()
        with forward_mode_enabled():
            return _Product.apply(ctx.matrix, ctx.entries, tangent)

    @staticmethod
    def vmap(info: Any, in_dims: Any, matrix: _Matrix, entries: Tensor, x: Tensor) -> Any:
        slices = Batched(x, in_dims[2])
        product = _Product.apply(matrix, entries, slices.merge(1))
        apart = product.unflatten(1, (info.batch_size, slices.shape[1]))
        return apart.movedim(1, 0).contiguous(), 0


@family.rewrite(*_RANKS, with_op=True, when=only.sparse(0, 1))
def multiply(op: OpOverload, a: Tensor, b: Tensor) -> Tensor:
    if not (_is_barred(a, b) and (a.dim(), b.dim()) in _RANKS[op]):
        return NotImplemented
    return _multiply(a, b)


@family.rewrite(
    aten.addmm.default,
    aten._sparse_addmm,
    aten.addmv,
    with_op=True,
    when=only.sparse(1, 2),
)
def multiply_and_add(
    op: OpOverload, addend: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any
) -> Tensor:
    ranks = (2, 1) if op is aten.addmv.default else (2, 2)
    if not (_is_barred(a, b, addend) and (a.dim(), b.dim()) == ranks):
        return NotImplemented
    product = _multiply(a, b) if alpha == 1 else _multiply(a, b) * alpha
    addend = addend.expand_as(product)
    return product if beta == 0 else torch.add(product, addend, alpha=beta)


@family.rewrite(aten.linear, when=only.sparse(0, 1))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (_is_barred(x, weight, bias) and x.dim() > 0 and weight.dim() == 2):
        return NotImplemented
    if x.layout in LAYOUTS:
        out = _multiply(x, weight.t())
    else:
        columns = x.unsqueeze(0).flatten(0, -2).t()
        out = _apply(weight, columns).t().contiguous()
        out = out.view(*x.shape[:-1], weight.size(0))
    return out if bias is None else out + bias


@family.rewrite(aten._sparse_mm.reduce, when=only.sparse(0, 1))
def multiply_and_reduce(a: Tensor, b: Tensor, reduce: str) -> Tensor:
    if not (_is_barred(a, b) and a.layout == torch.sparse_csr and a.dim() == b.dim() == 2):
        return NotImplemented
    if reduce == "sum":
        return _multiply(a, b)
    with outside_transforms():
        counts, columns, values = a.crow_indices().diff(), a.col_indices(), a.values()
    if reduce == "mean":
        return _multiply(a, b) / counts.clamp(min=1)[:, None]
    if reduce not in ("amax", "amin", "max", "min") or a.size(1) != b.size(0):
        raise RuntimeError(f"cannot take the {reduce} of {list(a.shape)} by {list(b.shape)}")
    terms = values[:, None] * b.index_select(0, columns)
    return _first_extremes(terms, counts, "a" + reduce[-3:])


def _first_extremes(terms: Tensor, counts: Tensor, reduce: str) -> Tensor:
    """Of each run of ``counts`` rows. As in the kernel, a tie goes to the first, and none is 0."""
    total, shape = terms.size(0), (counts.size(0), terms.size(1))
    runs = torch.repeat_interleave(counts.long(), output_size=total)[:, None].expand_as(terms)
    known = terms.detach()
    best = known.new_zeros(shape).scatter_reduce(0, runs, known, reduce, include_self=False)
    wins = (known == best.gather(0, runs)) | known.isnan()
    places = torch.arange(total, device=terms.device)[:, None].where(wins, total)
    first = places.new_full(shape, total).scatter_reduce(0, runs, places, "amin")
    return torch.cat([terms, terms.new_zeros(1, shape[1])]).gather(0, first)


def _is_barred(a: Tensor, b: Tensor, addend: Tensor | None = None) -> bool:
    """Whether one operand is a shared sparse matrix, which a transform would fail on."""
    matrix, x = (a, b) if a.layout in LAYOUTS else (b, a)
    if x.layout in LAYOUTS or matrix.dim() != 2 or ask.batch_levels(matrix):
        return False
    if matrix.layout == torch.sparse_coo:
        return "Jvp" in ask.transforms() and not ask.is_constant(addend, x)
    return ask.derivative_order() > 0


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    if a.layout in LAYOUTS:
        return _apply(a, b)
    return _apply(b, a.t(), is_transposed=True).t().contiguous()


def _apply(matrix: Tensor, x: Tensor, is_transposed: bool = False) -> Tensor:
    if x.dim() == 1:
        return _apply(matrix, x[:, None], is_transposed)[:, 0]
    *_, plain = peel(matrix)
    with outside_transforms():
        entries = matrix if matrix.layout == torch.sparse_coo else plain.values()
    return _Product.apply(_Matrix(plain, is_transposed), entries, x)


def _refuse_derivative() -> None:
    raise RuntimeError(
        "Under torch.func, a sparse matrix itself has a derivative only in the COO layout and in "
        "reverse mode. Detach it, or write the product as "
        "out.index_add(0, rows, values[:, None] * x[columns])."
    )
