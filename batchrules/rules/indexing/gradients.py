"""Gradients of ``scatter_reduce`` and ``index_reduce`` that batch better than PyTorch's."""

import math
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, aten
from batchrules.rules.indexing import whole_rows
from batchrules.rules.indexing.indices import checked_index, size_along

family = Family("indexing")


@family.rewrite(
    aten.scatter_reduce.two,
    aten.scatter_reduce_.two,
    aten.index_reduce,
    aten.index_reduce_,
    with_op=True,
)
def product(
    op: OpOverload,
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool,
) -> Any:
    """PyTorch's formula branches on whether two zeros meet in one product, which differs from
    slice to slice, and if they do it fails on a batched cotangent. This one has no branch. It
    also serves ``grad`` without vmap, since ``jacrev`` maps over the backward pass only."""
    if reduce != "prod" or not (ask.records_grad(x, src) and _is_within_reach()):
        return NotImplemented
    target, places, factors = (Batched(tensor, None) for tensor in (x, index, src))
    size = size_along(target, dim)
    checked_index(places, size, op, target, dim, places, factors, reduce, include_self=include_self)
    # ``x`` is saved for the backward pass, and may be overwritten.
    base, index, src = torch.atleast_1d(x.clone(), index, src)
    if op.overloadpacket in (aten.index_reduce, aten.index_reduce_):
        index = index.view(index.size(0), *[1] * (src.dim() - dim % src.dim() - 1)).expand_as(src)
    if index.numel():
        src = src[tuple(map(slice, index.shape))]
        base = base if include_self else base.scatter(dim, index, 1)
        base = base * _Products.apply(src, dim, index, base.shape)
    result = base.view(x.shape)
    return x.copy_(result) if ask.writes(op) else result


def _is_within_reach() -> bool:
    """The formula here is exact for one reverse pass or two."""
    return ask.transforms().count("Grad") in (1, 2) and ask.allows_reverse_only_function()


class _Products(torch.autograd.Function):
    """For each place of a tensor of ``shape``, the product of the factors sent there."""

    generate_vmap_rule = True

    @staticmethod
    def forward(factors: Tensor, dim: int, index: Tensor, shape: torch.Size) -> Tensor:
        return factors.new_ones(shape).scatter_reduce(dim, index, factors, "prod")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        factors, ctx.dim, index, _ = inputs
        ctx.save_for_backward(factors, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factors, index = ctx.saved_tensors
        others = _product_of_others(factors, ctx.dim, index, grad.shape)
        return grad.gather(ctx.dim, index) * others, None, None, None


def _product_of_others(factors: Tensor, dim: int, index: Tensor, shape: torch.Size) -> Tensor:
    """For each factor, the product of the others at its place. Exact at zeros, and so is its
    derivative."""

    def sum_of_others(terms: Tensor) -> Tensor:
        return terms.new_zeros(shape).scatter_add(dim, index, terms).gather(dim, index) - terms

    is_zero = factors == 0
    nonzero = factors.masked_fill(is_zero, 1)
    nonzero_others = _Products.apply(nonzero, dim, index, shape).gather(dim, index) / nonzero
    zeros_met = sum_of_others(is_zero.long())
    # A single other zero is kept as a variable, for the second derivative.
    the_zero = sum_of_others(factors.masked_fill(~is_zero, 0))
    return nonzero_others * torch.where(
        zeros_met == 1, the_zero, (zeros_met == 0).to(factors.dtype)
    )


@family.rewrite(aten.scatter_reduce.two)
def extremum(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool
) -> Any:
    """Faster than PyTorch's formula, which compares everything twice, multiplies by booleans,
    and computes the gradient of ``x`` even if nothing wants it."""
    if (
        reduce in ("amax", "amin")
        and ask.is_differentiated(src)
        and ask.batch_levels(src)
        and ask.allows_reverse_only_function()
        and ask.has_values(src)
        and src.is_cpu
        and src.shape == index.shape
        and src.numel() * math.prod(vmap.batch_size for vmap in ask.vmaps())
        >= whole_rows.MIN_ELEMENTS
    ):
        return _Extrema.apply(x, dim, index, src, reduce, include_self)
    return NotImplemented


class _Extrema(torch.autograd.Function):
    """Ties share the gradient evenly. As in PyTorch, ``x`` counts in a tie even if excluded."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
    ) -> Tensor:
        return x.scatter_reduce(dim, index, src, reduce, include_self=include_self)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.dim, index, src, _, ctx.include_self = inputs
        ctx.save_for_backward(x, index, src, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, index, src, result = (tensor.detach() for tensor in ctx.saved_tensors)
        # Comparing in place gives ones and zeros of the gradient's dtype.
        src_won, x_won = result.gather(ctx.dim, index).eq_(src), result.clone().eq_(x)
        share = grad / x_won.scatter_add(ctx.dim, index, src_won)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = share * x_won
            grad_x = grad_x if ctx.include_self else grad_x.scatter(ctx.dim, index, 0)
        return grad_x, None, None, share.gather(ctx.dim, index) * src_won, None, None
