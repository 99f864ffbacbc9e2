"""``take`` and ``put``, which index a slice as if it were flattened."""

from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, assign, aten
from batchrules.rules.indexing.indices import checked_index, flat, numel, slice_numbers

family = Family("indexing")


@family.rule(aten.take, with_op=True)
def take(op: OpOverload, x: Batched, index: Batched) -> Batched:
    if x.is_shared:
        return Batched(op(x.value, index.move()))
    index = checked_index(index, numel(x), op, x, index, wraps=True)
    if _is_sparing(x, index):
        return Batched(x.move()[_coordinates(x, index)].view(x.batch_size, *index.shape))
    places = flat(index).expand(x.batch_size, -1)
    return Batched(flat(x).gather(1, places).view(x.batch_size, *index.shape))


@family.rule(aten.put, aten.put_, with_op=True)
def put(op: OpOverload, x: Batched, index: Batched, source: Batched, accumulate: bool) -> Batched:
    index = checked_index(index, numel(x), op, x, index, source, accumulate, wraps=True)
    is_in_place = op is aten.put_.default
    if is_in_place and _is_sparing(x, index):
        x.move().index_put_(_coordinates(x, index), flat(source), accumulate)
        return x
    rows, places, source_rows = (flat(t).expand(x.batch_size, -1) for t in (x, index, source))
    if is_in_place and (x.ndim <= 1 or x.move().is_contiguous()):  # Then ``rows`` is a view.
        (rows.scatter_add_ if accumulate else rows.scatter_)(1, places, source_rows)
        return x
    rows = (rows.scatter_add if accumulate else rows.scatter)(1, places, source_rows)
    result = rows.reshape(x.batch_size, *x.shape)
    return Batched(assign(x.move(), result) if is_in_place else result)


def _is_sparing(x: Batched, index: Batched) -> bool:
    """Whether flattening might copy ``x``, and coordinates are fewer numbers than that.

    They need an index that is known to be in range.
    """
    is_checked = index.value.is_cpu and ask.has_values(index.value)
    is_strided = is_checked and x.ndim > 1 and not x.move()[0].is_contiguous()
    return is_strided and 0 < x.ndim * numel(index) < numel(x)


def _coordinates(x: Batched, index: Batched) -> tuple[Tensor, ...]:
    rest, found = flat(index), []
    for size in reversed(x.shape):
        found.append(rest % size)
        rest = rest // size
    return slice_numbers(x, 2), *reversed(found)
