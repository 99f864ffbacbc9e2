"""Ops that copy, cast or lay out values, among them those that ``functionalize`` emits."""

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
    map_batched,
    only,
    overloads,
    per_sample,
    refuse,
)

family = Family("copies")

family.composite(aten.chalf, aten.diagflat, aten.moveaxis, aten.native_channel_shuffle)
family.composite(aten.flatten_dense_tensors, aten.unflatten_dense_tensors)
family.pointwise(aten.fill.Scalar, aten.zero)

_COPIES_OF_VIEWS = (
    *(aten.permute_copy, aten.t_copy, aten.transpose_copy),
    *(aten.squeeze_copy, aten.unsqueeze_copy, aten.view_copy.dtype),
    *(aten.select_copy, aten.slice_copy, aten.split_copy, aten.unbind_copy),
    *(aten.view_as_complex_copy, aten.view_as_real_copy),
    *(aten._conj_copy, aten._neg_view_copy, aten.detach_copy),
)


@family.rule(*_COPIES_OF_VIEWS, with_op=True)
def copy_of_view(op: OpOverload, *args: Any) -> Any:
    (view,) = overloads(str(op).replace("_copy", ""))
    return map_batched(_dense_copy, per_sample(view, *args))


def _dense_copy(x: Batched) -> Batched:
    return Batched(x.move().clone(memory_format=torch.contiguous_format))


@family.rule(aten.view.dtype)
def view_as_dtype(x: Batched, dtype: torch.dtype) -> Batched:
    if not x.ndim and dtype.itemsize != x.dtype.itemsize:
        return refuse(aten.view.dtype, x, dtype)
    return Batched(x.move().view(dtype))


@family.rule(aten.fill.Tensor, replaces="raises under an outer grad")
def fill(x: Batched, value: Batched) -> Batched:
    return refuse(aten.fill.Tensor, x, value) if value.ndim else copy(x, value, False)


@family.rule(
    aten.fill_.Tensor,
    replaces="raises under an outer grad",
    with_op=True,
    when=only.batched("value"),
)
def fill_(op: OpOverload, x: Batched, value: Batched) -> None:
    if value.ndim:
        return refuse(op, x, value)
    assign(x.move(), value.move(ndim=x.ndim))


@family.rewrite(aten.fill_.Tensor, when=only.forward_mode)
def fill_with_tangent(x: Tensor, value: Tensor) -> Tensor:
    """If ``x`` has no tangent yet, PyTorch fills in one that is not batched."""
    if value.dim() or not (ask.under_vmap() and ask.has_tangent(value)):
        return NotImplemented
    return assign(x, value)


@family.rule(aten.copy.default)
def copy(x: Batched, source: Batched, non_blocking: bool) -> Batched:
    if source.ndim > x.ndim:
        return refuse(aten.copy, x, source, non_blocking)
    values = source.move(ndim=x.ndim).expand(x.batch_size, *x.shape)
    dense = torch.contiguous_format
    return Batched(values.to(x.device, x.dtype, non_blocking, copy=True, memory_format=dense))


@family.per_sample_rule(aten.unsafe_split_with_sizes)
def unsafe_split_with_sizes(x: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    """Copies, since the caller may write to the parts as if they were no views."""
    return [part.clone() for part in x.split_with_sizes(sizes, dim)]
