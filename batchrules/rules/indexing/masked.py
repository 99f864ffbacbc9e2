"""Ops that take a mask. A running count of it stands in for ``nonzero``, whose shape varies."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules import native
from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    assign,
    aten,
    broadcast_batch,
    rehearse,
    require,
)
from batchrules.rules.indexing.indices import flat, flat_as, numel

family = Family("indexing")


@family.rule(aten.masked_fill.Tensor, aten.masked_fill_.Tensor, with_op=True)
def masked_fill(op: OpOverload, x: Batched, mask: Batched, value: Batched) -> Any:
    rehearse(op, x, mask, value)
    if value.is_shared:
        return broadcast_batch(op, x, mask, value)
    filled = broadcast_batch(torch.where, mask, fill_value(value, x), x)
    return assign(x.move(), filled.value) if op is aten.masked_fill_.Tensor else filled.contiguous()


def fill_value(value: Batched, x: Batched) -> Batched:
    """``value`` in the dtype of ``x``. As in eager, one that overflows is refused."""
    if value.dtype == x.dtype and value.device == x.device:
        return value
    numbers = value.value.detach()
    if numbers.is_complex() and not (x.dtype.is_complex or x.dtype == torch.bool):
        require(numbers.imag == 0, f"value cannot be converted to type {x.dtype} without overflow")
        numbers = numbers.real
    if x.dtype.is_floating_point:  # NaN and infinities fit, and would hide the other extremes.
        numbers = numbers.nan_to_num(0, 0, 0)
    for extreme in (not numbers.is_complex() and ask.extremes(numbers)) or ():
        torch.full((2,), extreme, dtype=x.dtype, device="cpu")
    return Batched(value.value.to(x.device, x.dtype), value.dim, value.batch_size)


@family.rule(aten.masked_scatter, aten.masked_scatter_, with_op=True)
def masked_scatter(op: OpOverload, x: Batched, mask: Batched, source: Batched) -> Batched:
    shape = rehearse(op, x, mask, source).shape
    supply, chosen = flat(source), flat_as(mask, shape)
    is_in_place = op is aten.masked_scatter_.default
    if supply.size(1) < chosen.size(1):
        message = "masked_scatter: the source has fewer elements than the mask has ones"
        require(chosen.sum(1) <= supply.size(1), message)
    if native.masks.serves(chosen, x.value, supply):
        out = x.value.new_empty(x.batch_size, *shape)
        native.masks.unpack(flat(Batched(out)), flat_as(x, shape), chosen, supply)
        return Batched(assign(x.move(), out) if is_in_place else out)
    counts = chosen.cumsum(1)
    # The places before the first one of the mask need something to read, too.
    supply = supply if supply.size(1) else F.pad(supply, (0, 1))
    places = counts.sub_(1).clamp_min_(0).expand(x.batch_size, -1)
    if ask.records_grad(supply):  # gather saves it, and the caller is free to overwrite the source.
        supply = supply[:, : max(counts.size(1), 1)].clone()
    taken = supply.expand(x.batch_size, -1).gather(1, places)
    result = torch.where(
        mask.move(ndim=len(shape)), taken.view(x.batch_size, *shape), x.move(ndim=len(shape))
    )
    return Batched(assign(x.move(), result) if is_in_place else result.contiguous())


@family.rule(aten.masked_scatter_backward, with_op=True)
def masked_scatter_backward(
    op: OpOverload, grad: Batched, mask: Batched, sizes: Sequence[int]
) -> Batched:
    shape = torch.broadcast_tensors(grad.move()[0], mask.move()[0])[0].shape
    chosen, size = flat_as(mask, shape), math.prod(sizes)
    gradients = flat_as(grad, shape).expand(grad.batch_size, -1)
    if native.masks.serves(chosen, gradients) and chosen.size(1) <= size:
        packed = native.masks.pack(gradients.new_empty(grad.batch_size, size), gradients, chosen)
        return Batched(packed.view(grad.batch_size, *sizes))
    places = (chosen.cumsum(1) * chosen).expand(grad.batch_size, -1)
    packed = torch.zeros(grad.batch_size, size + 1, dtype=grad.dtype, device=grad.device)
    # What the mask leaves out goes to place 0.
    return Batched(packed.scatter(1, places, gradients)[:, 1:].reshape(grad.batch_size, *sizes))


@family.per_sample_rule(
    aten.masked_select_backward, replaces="raises where the mask has more dims than the input"
)
def masked_select_backward(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device).masked_scatter(mask, grad)


@family.rule(aten.nonzero_static, with_op=True)
def nonzero_static(op: OpOverload, x: Batched, *, size: int, fill_value: int) -> Batched:
    if size < 0:
        rehearse(op, x, size=size, fill_value=fill_value)
    count = numel(x)
    # The k-th nonzero element comes after as many elements as have a running count of k or less.
    counts = flat(x).bool().cumsum(1).clamp_max_(size)
    runs = counts.new_zeros(x.batch_size, size + 1)
    runs.scatter_add_(1, counts, counts.new_ones(()).expand_as(counts))
    positions = runs[:, :size].cumsum(1)
    everywhere = torch.ones(x.shape, dtype=torch.bool, device=x.device)
    coordinates = op(everywhere, size=count + 1, fill_value=fill_value)
    found = coordinates.index_select(0, positions.flatten())
    return Batched(found.view(x.batch_size, size, x.ndim))
