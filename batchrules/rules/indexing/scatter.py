"""``gather`` and the ``scatter`` ops. The batch is one more dim, so no index can leave it."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    aten,
    decompose,
    laid_out_like,
    only,
    per_sample,
    rehearse,
)
from batchrules.rules.indexing import whole_rows
from batchrules.rules.indexing.indices import checked_index, numel, size_along

family = Family("indexing")


@family.rule(aten.cummaxmin_backward, with_op=True)
def spread_to_extremes(op: OpOverload, grad: Batched, x: Batched, index: Batched, dim: int) -> Any:
    """PyTorch's definition, which under a transform copies its zeros before it adds to them."""

    def spread(grad: Tensor, x: Tensor, index: Tensor) -> Tensor:
        has_room = ask.batch_levels(index) <= ask.batch_levels(grad)
        if not (x.numel() and has_room and ask.allows_reverse_only_function()):
            return decompose(op, grad, x, index, dim)
        return grad.new_zeros(x.shape, dtype=x.dtype).scatter_add_(dim, index, grad)

    return per_sample(spread, grad, x, index)


@family.rule(aten.scatter_, with_op=True)
def scatter_in_place(
    op: OpOverload, x: Batched, dim: int, index: Batched, src: Any, **reduce: Any
) -> None:
    checked_index(index, size_along(x, dim), op, x, dim, index, src, **reduce)
    src = src.expand(ndim=1) if isinstance(src, Batched) else src
    op(x.move(ndim=1), x.physical_dim(dim), index.expand(ndim=1), src, **reduce)


@family.rule(
    aten.gather.default,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.scatter_add_.default,
    aten.scatter_reduce.two,
    aten.scatter_reduce_.two,
    replaces="is slower where the index picks whole rows, as in graph networks",
    with_op=True,
    when=only.strided("index") & only.large(whole_rows.MIN_ELEMENTS),
)
def by_whole_rows(
    op: OpOverload, x: Batched, dim: int, index: Batched, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("sparse_grad") or not _is_row_index(index, x, dim):
        return NotImplemented
    target, dim, places = x.expand(), x.physical_dim(dim), index.move()
    if not whole_rows.rows_pay(op, target, dim, places.size(dim)):
        return NotImplemented
    vectors = places.flatten(dim + 1)[..., 0]
    found = ask.extremes(vectors)
    is_in_range = found and found[0] >= 0 and found[1] < target.size(dim)
    # The built-in rule also takes a larger source, and reports errors in a slice's own terms.
    if not is_in_range or any(isinstance(a, Batched) and a.shape != index.shape for a in args):
        return NotImplemented
    args = tuple(arg.expand() if isinstance(arg, Batched) else arg for arg in args)
    return Batched(whole_rows.by_rows(op, target, dim, vectors, *args, **kwargs))


def _is_row_index(index: Batched, x: Batched, dim: int) -> bool:
    """Whether ``index`` spans ``x`` in the other dims, and is expanded over those after ``dim``."""
    if index.ndim != x.ndim or not -x.ndim <= dim < x.ndim or dim % x.ndim == x.ndim - 1:
        return False
    dim, shape, strides = dim % x.ndim, index.shape, index.move().stride()[1:]
    return (
        all(strides[d] == 0 or shape[d] == 1 for d in range(dim + 1, x.ndim))
        and all(shape[d] == size for d, size in enumerate(x.shape) if d != dim)
        and index.dtype == torch.int64
    )


@family.rule(
    aten.gather.default,
    replaces="makes a gradient of a shared input per slice under an outer backward pass",
    when=only.shared("self") & only.requires_grad("self"),
)
def gather_from_shared(x: Batched, dim: int, index: Batched, *, sparse_grad: bool) -> Any:
    if not (x.is_shared and 0 < x.ndim == index.ndim and ask.records_grad(x.value)):
        return NotImplemented
    if dim % x.ndim and numel(x) <= numel(index):  # Then merging would copy more than it spares.
        return NotImplemented
    picked = x.value.gather(dim, index.merge(dim), sparse_grad=sparse_grad)
    return Batched.split(picked, dim, index.batch_size).contiguous()


@family.rule(
    aten.select_scatter,
    replaces="writes the source once per entry of the dim, which multiplies its gradient",
)
def select_scatter(x: Batched, src: Batched, dim: int, index: int) -> Batched:
    if not x.ndim:
        rehearse(aten.select_scatter.default, x, src, dim, index)
    return Batched(aten.select_scatter(x.expand(), src.expand(), x.physical_dim(dim), index))


@family.rule(aten.slice_scatter, replaces="fails on bounds that are negative or beyond the end")
def slice_scatter(x: Batched, src: Batched, dim: int, *bounds: int | None) -> Batched:
    if not x.ndim:
        rehearse(aten.slice_scatter.default, x, src, dim, *bounds)
    result = aten.slice_scatter(x.expand(), src.expand(), x.physical_dim(dim), *bounds)
    return Batched(laid_out_like(x, result))
