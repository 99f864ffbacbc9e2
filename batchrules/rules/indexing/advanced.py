"""``x[indices]`` and ``x[indices] = values``, in the cases that the built-in rules get wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    assign,
    aten,
    only,
    per_sample,
    rehearse,
)
from batchrules.rules.indexing.indices import common_length

family = Family("indexing")

Indices = Sequence[Tensor | None]

_IN_PLACE = (aten.index_put_.default, aten._index_put_impl_.default)
MASKS = (torch.bool, torch.uint8)
HAS_MASK = only.dtype("indices", *MASKS)


@family.rule(
    aten.index.Tensor,
    aten.index_put.default,
    replaces="takes a mask's rank for that of its indices, and misplaces the batch",
    with_op=True,
    when=HAS_MASK,
)
def mask_among_indices(
    op: OpOverload, x: Batched, indices: list[Batched | None], *rest: Any
) -> Any:
    if not _has_misread_mask(indices):
        return NotImplemented

    def call(x: Tensor, indices: Indices, *rest: Any) -> Tensor:
        return op(x, without_masks(x, indices, torch.nonzero), *rest)

    return per_sample(call, x, indices, *rest)


@family.rule(
    *_IN_PLACE, replaces="may transpose the values unless the indexed dims come first", with_op=True
)
def index_put_in_place(
    op: OpOverload, x: Batched, indices: list[Batched | None], values: Batched, *flags: bool
) -> Any:
    dims = _indexed_dims(indices)
    is_shared = all(index is None or index.is_shared for index in indices)
    is_served = _are_adjacent(dims) and (is_shared or dims[0] == 0)
    if (is_served and not _has_misread_mask(indices)) or not dims:
        return NotImplemented

    def put(x: Tensor, indices: Indices, values: Tensor) -> None:
        indices = without_masks(x, indices, torch.nonzero)
        dims, given = _indexed_dims(indices), [index for index in indices if index is not None]
        if _are_adjacent(dims):  # The indices' dims then lie in their place, and not in front.
            rank = max(index.dim() for index in given)
            values = _padded(values, x.dim() - len(dims) + rank)
            values = values.movedim(tuple(range(dims[0], dims[0] + rank)), tuple(range(rank)))
        op(x.movedim(dims, tuple(range(len(dims)))), given, values, *flags)

    return per_sample(put, x, indices, values)


@family.rewrite(aten.index_put.default, *_IN_PLACE, with_op=True, when=HAS_MASK)
def put_under_batched_mask(
    op: OpOverload, x: Tensor, indices: Indices, values: Tensor, accumulate: bool, *unsafe: bool
) -> Any:
    """The result has a fixed shape, though the number of places written may not."""
    if not any(i is not None and i.dtype in MASKS and ask.batch_levels(i) for i in indices):
        return NotImplemented
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    first, mask = next((dim, index) for dim, index in given if index.dtype in MASKS)
    others = [index for dim, index in given if dim != first]
    trailing = x.dim() - first - mask.dim()
    if not others and not (values.dim() > trailing >= 0 and values.size(-trailing - 1) != 1):
        result = _put_by_where(x, first, mask, values, accumulate)
    elif values.numel() == 1 and mask.dim() and all(map(_is_one_place, others)):
        result = _put_with_spare_place(x, indices, first, values, accumulate)
    else:
        return op(x, without_masks(x, indices, _equally_many), values, accumulate, *unsafe)
    return assign(x, result) if ask.writes(op) else result


def _put_by_where(x: Tensor, first: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """A lone mask from dim ``first`` on, and the same values for each place that it selects."""
    trailing = x.dim() - first - mask.dim()
    _check_mask(x, mask, first)
    one_place = [*x.shape[:first], 1, *x.shape[first + mask.dim() :]]
    if values.numel() != 1 or accumulate:  # Otherwise eager fills, with a value of any dtype.
        target = torch.empty(one_place, dtype=x.dtype, device=x.device)
        place = [*[None] * first, torch.zeros(1, dtype=torch.int64)]
        rehearse(aten.index_put_.default, target, place, Batched(values, None))
    else:
        values = values.reshape(())
    values = _padded(values.to(x.device, x.dtype), len(one_place))
    values = values.reshape((*values.shape[:first], *[1] * mask.dim(), *values.shape[first + 1 :]))
    chosen = mask.to(x.device, torch.bool).reshape((*mask.shape, *[1] * trailing))
    return torch.where(chosen, x + values if accumulate else values, x)


def _put_with_spare_place(
    x: Tensor, indices: Indices, dim: int, value: Tensor, accumulate: bool
) -> Tensor:
    """The mask at ``dim`` becomes indices padded with -1, which is a place added for them."""
    plain = without_masks(x, indices, lambda mask: mask.nonzero_static(size=mask.numel()))
    roomy = torch.cat([x, x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :])], dim)
    return aten.index_put(roomy, plain, value, accumulate).narrow(dim, 0, x.size(dim)).contiguous()


def _is_one_place(index: Tensor) -> bool:
    return index.dtype not in MASKS and index.numel() == 1


def _equally_many(mask: Tensor) -> Tensor:
    """``nonzero``, if every slice has as many."""
    count = common_length(
        mask.count_nonzero(),
        "the selection of a mask that is paired with other indices or with a list of values",
        "use torch.where or masked_scatter",
    )
    return torch.nonzero_static(mask, size=count)


def without_masks(
    x: Tensor, indices: Indices, nonzero: Callable[[Tensor], Tensor]
) -> list[Tensor | None]:
    """Each mask becomes one index per dim that it covers."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in MASKS:
            _check_mask(x, index, len(plain))
            plain += nonzero(index).unbind(1)
        else:
            plain.append(index)
    if len(plain) > x.dim():
        raise IndexError(f"too many indices for tensor of dimension {x.dim()} (got {len(plain)})")
    return plain


def _check_mask(x: Tensor, mask: Tensor, dim: int) -> None:
    if mask.shape != x.shape[dim : dim + mask.dim()]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(x.shape)} at index {dim}"
        )


def _has_misread_mask(indices: list[Batched | None]) -> bool:
    given = [index for index in indices if index is not None]
    masks = [index for index in given if index.dtype in MASKS]
    return len(given) > 1 and any(m.ndim != 1 for m in masks) and all(m.is_shared for m in masks)


def _indexed_dims(indices: Sequence[object]) -> list[int]:
    return [dim for dim, index in enumerate(indices) if index is not None]


def _are_adjacent(dims: list[int]) -> bool:
    return bool(dims) and dims[-1] - dims[0] == len(dims) - 1


def _padded(values: Tensor, ndim: int) -> Tensor:
    return values[(None,) * (ndim - values.dim())]
