"""Ops that copy, cast or lay out values, among them those that ``functionalize`` emits."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    aten,
    map_batched,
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
    *(aten.select_copy, aten.slice_copy, aten.split_copy),
    *(aten.view_as_complex_copy, aten.view_as_real_copy),
    *(aten._conj_copy, aten._neg_view_copy, aten.detach_copy),
)


@family.rule(*_COPIES_OF_VIEWS, with_op=True)
def copy_of_view(op: OpOverload, *args: Any) -> Any:
    (view,) = overloads(str(op).replace("_copy", ""))
    return map_batched(_dense_copy, per_sample(view, *args))


def _dense_copy(x: Batched) -> Batched:
    return Batched(x.move().clone(memory_format=torch.contiguous_format))


@family.rule(aten.fill.Tensor, replaces="raises under an outer grad")
def fill(x: Batched, value: Batched) -> Batched:
    return refuse(aten.fill.Tensor, x, value) if value.ndim else copy(x, value, False)


@family.rule(
    aten.fill_.Tensor,
    replaces="raises under an outer grad",
    with_op=True,
    when=lambda x, value: bool(ask.batch_levels(value)),
)
def fill_(op: OpOverload, x: Batched, value: Batched) -> None:
    if value.ndim:
        return refuse(op, x, value)
    x.move().copy_(value.move(ndim=x.ndim))


@family.rule(aten.copy.default)
def copy(x: Batched, source: Batched, non_blocking: bool) -> Batched:
    if source.ndim > x.ndim:
        return refuse(aten.copy, x, source, non_blocking)
    values = source.move(ndim=x.ndim).expand(x.batch_size, *x.shape)
    dense = torch.contiguous_format
    return Batched(values.to(x.device, x.dtype, non_blocking, copy=True, memory_format=dense))


@family.rewrite(aten.copy_.default, when=lambda *_: ask.transforms()[-1] == "Functionalize")
def copy_with_derivative(x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    """``functionalize`` turns ``copy_``, with which many rules write, into an op that has no
    derivative. Adding to -0.0 changes no value, not even the sign of a zero."""
    is_inexact = x.dtype.itemsize > 1 and (x.is_floating_point() or x.is_complex())
    is_wanted = ask.records_grad(x, source) or ask.has_tangent(x, source)
    if not (is_inexact and is_wanted and ask.has_values(x)):
        return NotImplemented
    values = source.to(x.device, x.dtype, copy=True)
    return x.masked_fill_(torch.ones((), dtype=torch.bool, device=x.device), -0.0).add_(values)


@family.per_sample_rule(aten.unsafe_split_with_sizes)
def unsafe_split_with_sizes(x: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    """Copies, since the caller may write to the parts as if they were no views."""
    return [part.clone() for part in x.split_with_sizes(sizes, dim)]
