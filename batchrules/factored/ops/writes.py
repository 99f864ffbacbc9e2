"""In-place ops. Each computes its result out of place, and that replaces part of the memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from batchrules._torch.dispatcher import OpOverload
from batchrules.core.ops import aten
from batchrules.factored import places
from batchrules.factored.form import Form, Stored
from batchrules.factored.matrix import strided_numbers
from batchrules.factored.ops import entrywise, joining, products, table
from batchrules.factored.ops.table import require
from batchrules.factored.view import Operand, View, memory_order


def _copy(target: View, source: Operand, non_blocking: bool = False) -> View:
    source = table.factored(source)
    require(table.broadcast(target, source) == target.shape and source.device == target.device)
    if source.is_same(target):  # ``g[i] *= c`` ends in this.
        return target
    form = table.form_in(source, target.dtype, target.shape)
    return table.laid_out(form, target.dtype, target)


def _zero(target: View, value: Any = 0) -> View:
    require(not isinstance(value, View) and getattr(value, "ndim", 0) == 0 and value == 0)
    form = target.form()
    return table.laid_out(form.holding(form.matrix._replace(blocks=())), target.dtype, target)


WRITES: dict[OpOverload, Callable[..., Any]] = {
    aten.copy_.default: _copy,
    **dict.fromkeys((aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor), _zero),
    **dict.fromkeys((aten.mul_.Tensor, aten.mul_.Scalar), entrywise.mul),
    **dict.fromkeys((aten.div_.Tensor, aten.div_.Scalar, aten.div_.Tensor_mode), entrywise.div),
    **dict.fromkeys((aten.add_.Tensor, aten.add_.Scalar), entrywise.add),
    **dict.fromkeys((aten.sub_.Tensor, aten.sub_.Scalar), entrywise.sub),
    **dict.fromkeys((aten.index_put_.default, aten._index_put_impl_.default), joining.index_put),
    aten.neg_.default: entrywise.neg,
    aten.abs_.default: entrywise.absolute,
    aten.pow_.Scalar: entrywise.power,
    aten.nan_to_num_.default: entrywise.nan_to_num,
    aten.masked_fill_.Scalar: entrywise.masked_fill,
    aten.addmm_.default: products.addmm,
    aten.addmv_.default: products.addmv,
}
_ACCUMULATING = (aten.addmm_.default, aten.addmv_.default)


def write(op: OpOverload, target: View | Tensor, /, *args: Any, **kwargs: Any) -> Stored | None:
    """The new content of the target's memory, or None if the target is dense and now updated."""
    function = WRITES[op]
    if isinstance(target, Tensor):
        require(op in _ACCUMULATING)
        total = function(target, *args, **kwargs)
        require(total.shape == target.shape)
        target.copy_(total)
        return None
    # An operand that partly overlaps the target is for the dense op to refuse.
    views = (x for x in args if isinstance(x, View) and x.stored is target.stored)
    require(all(x.is_same(target) or _lie_apart(x, target) for x in views))
    order = memory_order(target)
    seen = target.permute(order)
    modes = list(zip(seen.shape, seen.strides, strict=True))
    if places.is_whole(modes, target.stored.size):
        result = function(target, *args, **kwargs)
        require(result.shape == target.shape)
        return result.permute(order).form().stored(range(target.ndim))

    matrix, run = target.stored
    axes, rows, row, columns, _ = target.stored.locate(seen.shape, seen.strides, seen.offset)
    require(places.is_whole(columns, matrix.width))
    numbers = strided_numbers(rows, row, matrix.device)
    require(len(numbers.unique()) == len(numbers))
    if function in (entrywise.mul, entrywise.div) and not any(kwargs.values()):
        # A loop that clips sample after sample then copies no factor.
        like = Form(seen.shape, axes, matrix)
        if (scale := _scale(target, like, args[0], function is entrywise.div)) is not None:
            whole = (matrix.zeros(matrix.height) + 1).index_copy_(0, numbers, scale)
            return Stored(entrywise.scaled(matrix, whole), run)
    result = function(target, *args, **kwargs)
    if result is target:
        return target.stored
    require(result.shape == target.shape)
    form = result.permute(order).form()
    require(form.axes == axes)
    return Stored(joining.replaced(matrix, numbers, form.matrix), run)


def _scale(target: View, like: Form, other: Operand, inverse: bool) -> Tensor | None:
    if isinstance(other, View):
        return None
    table.first_view((target, other))
    require(table.broadcast(target, other) == target.shape)
    dtype = table.promoted(target, other)
    tensor = table.as_tensor(other, target.device, dtype).expand(target.shape)
    return entrywise.scale_of(like, tensor.permute(memory_order(target)), dtype, inverse)


def _lie_apart(a: View, b: View) -> bool:
    first, second = sorted((a, b), key=lambda view: view.offset)
    return first.offset + places.reach(zip(first.shape, first.strides, strict=True)) < second.offset
