"""``gather`` and ``scatter`` with an index that picks whole rows.

Such an index is a vector expanded over the trailing dims. ATen's CPU kernels move whole rows
for it only along the first dim, which the batch takes, and otherwise go element by element.
Folding all the leading dims into one brings the fast kernels back.

The functions here take physical tensors, whose first dim is the batch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from batchrules import native
from batchrules.authoring import OpOverload, ask, aten

# ATen's row kernel for scatter starts at this width.
MIN_WIDTH = 16
# With fewer elements, working out the rows costs more than it saves.
MIN_ELEMENTS = 1 << 15

_TAKES_ROW_NUMBERS = {
    aten.gather.default: aten.index_select.default,
    aten.scatter.src: aten.index_copy.default,
    aten.scatter_.src: aten.index_copy_.default,
    aten.scatter.value: aten.index_fill.int_Scalar,
    aten.scatter_.value: aten.index_fill_.int_Scalar,
}


def along(op: OpOverload, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """``gather`` or a ``scatter`` with one vector of indices per slice, as in ``index_add``."""
    vectors = index.view(index.size(0), *[1] * (dim - 1), index.size(1))
    if rows_pay(op, x, dim, index.size(1)):
        return by_rows(op, x, dim, vectors, *args, **kwargs)
    if op is aten.gather.default and ask.records_grad(x):
        # gather would save ``x``, which the caller is free to overwrite before the backward.
        if index.size(1) < x.size(dim):
            return _by_subscript(x, dim, index)
        x = x.clone()
    places = vectors.view(*vectors.shape, *[1] * (x.dim() - dim - 1))
    return op(x, dim, places.expand(_with_size(x, dim, index.size(1))), *args, **kwargs)


def rows_pay(op: OpOverload, x: Tensor, dim: int, count: int) -> bool:
    """Whether ``by_rows`` is faster for ``count`` rows. A compiler makes its own kernels."""
    if not (x.is_cpu and ask.has_values(x)):
        return False
    shape = x.shape
    width = shape[dim + 1 :].numel()
    return (
        width >= MIN_WIDTH
        and shape[:dim].numel() * count * width >= MIN_ELEMENTS
        and (x.is_contiguous() or not (op is aten.gather.default or ask.writes(op)))
    )


def by_rows(op: OpOverload, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The op on tensors folded into matrices. ``index`` ends at ``dim``, and must be in range."""
    leading, size, width = x.shape[:dim], x.size(dim), x.shape[dim + 1 :].numel()
    if (how := _native_reduction(op, x, dim, *args, **kwargs)) and index.dtype == torch.int64:
        x_rows, source = (t.flatten(dim + 1) for t in (x, args[0]))
        return native.rows.scattered(x_rows, index, source, *how).view(x.shape)
    starts = torch.arange(0, leading.numel() * size, size, device=x.device)
    numbers = (index + starts.view(*leading, 1)).flatten()
    rows, *rest = (
        t.reshape(t.numel() // width, width) if isinstance(t, Tensor) else t for t in (x, *args)
    )
    if op in _TAKES_ROW_NUMBERS:
        result = _TAKES_ROW_NUMBERS[op](rows, 0, numbers, *rest)
    else:
        result = op(rows, 0, numbers[:, None].expand(-1, width), *rest, **kwargs)
    return result.view(_with_size(x, dim, index.size(-1)) if op is aten.gather.default else x.shape)


def _by_subscript(x: Tensor, dim: int, index: Tensor) -> Tensor:
    slices = torch.arange(x.size(0), device=x.device)[:, None]
    in_range = index.masked_fill(index < 0, x.size(dim))  # A subscript would count from the end.
    return x.movedim(dim, 1)[slices, in_range].movedim(1, dim).contiguous()


def _native_reduction(
    op: OpOverload, x: Tensor, dim: int, *args: Any, include_self: bool = True, **_: Any
) -> tuple[str, bool] | None:
    """The options of the C++ kernel, if that takes the call. It gives each thread whole slices."""
    if op not in (aten.scatter_add.default, aten.scatter_reduce.two):
        return None
    source, reduce = args[0], args[1] if args[1:] else "sum"
    is_served = reduce in native.rows.REDUCTIONS and native.serves_directly(x, source)
    has_enough_slices = x.shape[:dim].numel() >= torch.get_num_threads()
    return (reduce, include_self) if is_served and has_enough_slices else None


def _with_size(x: Tensor, dim: int, size: int) -> tuple[int, ...]:
    return *x.shape[:dim], size, *x.shape[dim + 1 :]
