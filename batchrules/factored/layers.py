"""The rules that answer with factors, for the ops that end a layer's backward in its weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._torch import weights
from batchrules.authoring import Batched, Family, OpOverload, ask, aten, per_sample
from batchrules.factored import making, scope, windows
from batchrules.factored.terms import patches_of
from batchrules.factored.windows import Axis

family = Family("factored")

_REPLACES = "writes out every sample's gradient, which batchrules.factored() asks it not to"
_NO_PADDING, _MAX = -1, 2
_MANY_POSITIONS = 128


@family.rule(aten.mm.default, aten.bmm.default, replaces=_REPLACES, when=scope.IS_ACTIVE)
def product(a: Batched, b: Batched) -> Any:
    """The dim that is summed over runs through the positions at which the weight was used."""
    if not (a.ndim == b.ndim > 1 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]):
        return NotImplemented
    shape = (*a.shape[:-1], b.shape[-1])
    held = _weighed(a.shape.numel() + b.shape.numel(), positions=a.shape[-1])
    if not (weights.awaits_gradient(shape) and making.pays(held, shape, a, b)):
        return NotImplemented
    return making.from_outer(a.expand(ndim=3).mT, b.expand(ndim=3), shape)


@family.rewrite(aten.ger.default, when=scope.IS_ACTIVE)
def outer_product(a: Tensor, b: Tensor) -> Any:
    """The gradient of the matrix in ``matrix @ vector``, which would be an entrywise product."""
    fits = a.dim() == b.dim() == 1 and a.dtype == b.dtype and not ask.under_autocast()
    if not (fits and ask.under_vmap() and weights.awaits_gradient((len(a), len(b)))):
        return NotImplemented
    return a[:, None].mm(b[None])


@family.rewrite(aten.bilinear.default, when=scope.IS_ACTIVE)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """A linear layer on the products of the two inputs' entries."""
    tensors = [a, b, weight] if bias is None else [a, b, weight, bias]
    if not (
        _is_weight(weight, ndim=3)
        and min(a.dim(), b.dim()) > 0
        and (a.shape[:-1], a.size(-1), b.size(-1)) == (b.shape[:-1], *weight.shape[1:])
        and (bias is None or bias.shape == weight.shape[:1])
        and all(tensor.dtype == weight.dtype for tensor in tensors)
        and 2 * math.prod(a.shape[:-1]) < len(weight)
        and not ask.under_autocast()
    ):
        return NotImplemented
    return F.linear((a[..., None] * b[..., None, :]).flatten(-2), weight.flatten(1), bias)


@family.rewrite(aten.index.Tensor, when=scope.IS_ACTIVE)
def rows_by_index(table: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """``table[ids]`` is an embedding, but its backward starts from a table of zeros per sample."""
    if len(indices) != 1 or not _is_lookup(table, ids := indices[0]):
        return NotImplemented
    assert ids is not None
    return F.embedding(torch.where(ids < 0, ids + len(table), ids), table)


@family.rewrite(aten.index_select.default, when=scope.IS_ACTIVE)
def selected_rows(table: Tensor, dim: int, ids: Tensor) -> Any:
    if dim not in (0, -2) or ids.dim() != 1 or not _is_lookup(table, ids):
        return NotImplemented
    return F.embedding(ids, table)


@family.rule(
    aten.convolution_backward.default, replaces=_REPLACES, when=scope.IS_ACTIVE, with_op=True
)
def convolution(op: OpOverload, grad: Batched, x: Batched, weight: Batched, *rest: Any) -> Any:
    """A linear layer on patches. If transposed, the input and the output change places."""
    *options, (wants_x, wants_weight, wants_bias) = rest
    _, stride, padding, dilation, transposed, _, groups = options
    shape = weight.shape
    if not (wants_weight and grad.ndim == x.ndim == len(shape) and weights.awaits_gradient(shape)):
        return NotImplemented
    narrow, wide = (x, grad) if transposed else (grad, x)
    axes = windows.axes(wide.shape[2:], narrow.shape[2:], shape[2:], stride, padding, dilation)
    weight_grad = _kernel_grad(narrow, wide, shape, axes, groups)
    if weight_grad is None:
        return NotImplemented
    x_grad = bias_grad = None
    only_x = *options, [True, False, False]
    if wants_x and weight.is_shared and not x.is_shared:
        merged = op(grad.merge(0), x.merge(0), weight.value, *only_x)[0]
        x_grad = Batched.split(merged, 0, x.batch_size)
    elif wants_x:
        x_grad = per_sample(op, grad, x, weight, *only_x)[0]
    if wants_bias:
        bias_grad = Batched(grad.expand().sum([1, *range(3, grad.ndim + 1)]))
    return x_grad, weight_grad, bias_grad


def _kernel_grad(
    narrow: Batched, wide: Batched, shape: Sequence[int], axes: Sequence[Axis], groups: int
) -> Batched | None:
    """From the side that has a position per patch, and the side that the patches are cut from."""
    live = (*shape[:2], *(len(axis.taps) for axis in axes))
    positions = narrow.shape[0] * math.prod(narrow.shape[2:])
    pixels = wide.shape[0] * math.prod(wide.shape[2:]) + 1
    by_patches = positions * (shape[0] + groups * math.prod(live[1:]))
    # The Gram matrices count here, since they may be larger than these factors.
    by_pixels = positions * shape[0] + pixels * wide.shape[1] + groups * (positions**2 + pixels**2)
    holds_pixels = positions > 1 and by_pixels < by_patches
    held = _weighed(by_pixels if holds_pixels else by_patches, positions)
    if not (0 not in (*live, *wide.shape) and making.pays(held, shape, narrow, wide)):
        return None
    taps = windows.pixel_numbers(wide.shape[0], axes, wide.device)
    left, right = (_by_group(side, groups) for side in (narrow, wide))
    if holds_pixels:
        result = making.from_patches(left, right, taps, live).value
    else:
        patches = patches_of(making.with_padding(right), taps)
        result = making.from_outer(left, patches, live).value
    for dim, (axis, size) in enumerate(zip(axes, shape[2:], strict=True), 3):
        if len(axis.taps) < size:
            whole = (*result.shape[:dim], size, *result.shape[dim + 1 :])
            result = aten.slice_backward(result, whole, dim, axis.taps.start, axis.taps.stop, 1)
    return Batched(result)


@family.rule(aten.embedding_dense_backward.default, replaces=_REPLACES, when=scope.IS_ACTIVE)
def embedding(grad: Batched, indices: Batched, height: int, padding: int, by_freq: bool) -> Any:
    if not _lookup_pays(grad, indices, height):
        return NotImplemented
    rows, slots = _compacted(indices, padding)
    spare = rows.size(1)
    table = per_sample(aten.embedding_dense_backward, grad, slots, spare + 1, spare, by_freq)
    return _as_lookup(rows, table, height)


@family.rule(aten._embedding_bag_backward.default, replaces=_REPLACES, when=scope.IS_ACTIVE)
def embedding_bag(grad: Batched, indices: Batched, *rest: Any) -> Any:
    offsets, bag_of, bag_size, winners, height, by_freq, mode, _, scales, padding = rest
    # Some releases count frequencies by an index's rank, which moving the padding would change.
    if (by_freq and padding != _NO_PADDING) or not _lookup_pays(grad, indices, height):
        return NotImplemented
    rows, slots = _compacted(indices, padding)
    spare = rows.size(1)
    if mode == _MAX:
        winners = _slots(rows, winners, padding)
    table = per_sample(
        aten._embedding_bag_backward,
        *(grad, slots, offsets, bag_of, bag_size, winners, spare + 1, by_freq, mode, False, scales),
        _NO_PADDING if padding == _NO_PADDING else spare,
    )
    return _as_lookup(rows, table, height)


@family.rule(aten.slice_backward.default, replaces=_REPLACES, when=scope.IS_ACTIVE)
def small_part(grad: Batched, shape: Sequence[int], *where: int) -> Any:
    """A bias cut from one flat vector of weights, or the first rows of a table of positions."""
    if making.is_factored(grad) or not weights.awaits_gradient(shape):
        return NotImplemented
    if not making.pays(4 * grad.shape.numel(), shape, grad):
        return NotImplemented
    return per_sample(aten.slice_backward, making.from_entries(grad), shape, *where)


def _by_group(images: Batched, groups: int) -> Tensor:
    """From slices of (images, channels, *axes) to a factor."""
    count, channels = images.shape[:2]
    split = images.expand().reshape(images.batch_size, count, groups, channels // groups, -1)
    return split.permute(0, 2, 1, 4, 3).flatten(2, 3)


def _weighed(held: int, positions: int) -> int:
    """Large Gram matrices take longer than writing the gradient, so must save half its memory."""
    return 2 * held if positions > _MANY_POSITIONS else held


def _is_weight(tensor: Tensor, ndim: int) -> bool:
    """Whether its per-sample gradients are being taken, by nothing but ``grad`` under vmaps."""
    return (
        tensor.dim() == ndim
        and ask.is_differentiated(tensor)
        and tensor.is_leaf
        and ask.under_vmap()
        and ask.derivative_order() == 1
    )


def _is_lookup(table: Tensor, ids: Tensor | None) -> bool:
    return (
        ids is not None
        and _is_weight(table, ndim=2)
        and table.is_floating_point()
        and ids.dtype in (torch.int32, torch.int64)
        and ids.device == table.device
        and 0 < 2 * ids.numel() < len(table)
    )


def _lookup_pays(grad: Batched, indices: Batched, height: int) -> bool:
    if not grad.ndim or indices.dtype not in (torch.int32, torch.int64):
        return False
    shape = height, grad.shape[-1]
    held = 2 * indices.shape.numel() * shape[1]  # The rows are copied, and sorted too.
    return weights.awaits_gradient(shape) and making.pays(held, shape, grad)


def _compacted(indices: Batched, padding: int) -> tuple[Tensor, Batched]:
    """Each sample's rows in order, and its indices into a table of just those.

    The op's own kernel then fills that small table, and so sees to bags, counts and repeats.
    """
    rows = indices.expand().reshape(indices.batch_size, -1).long().sort().values.contiguous()
    return rows, _slots(rows, indices, padding)


def _slots(rows: Tensor, indices: Batched, padding: int) -> Batched:
    """The padding goes to a spare row after the others."""
    # Unlike ``contiguous``, ``cat`` orders the dims of outer vmaps too, or ``searchsorted`` warns.
    wanted = torch.cat([indices.expand().reshape(len(rows), -1).long()])
    slots = torch.searchsorted(rows, wanted).masked_fill(wanted == padding, rows.size(1))
    return Batched(slots.view(len(rows), *indices.shape).to(indices.dtype))


def _as_lookup(rows: Tensor, table: Batched, height: int) -> Batched:
    entries = table.expand()[:, None, :-1]
    return making.from_lookup(rows[:, None], entries, (height, entries.size(3)))
