"""``take`` and ``put``, which index a slice as if it were flattened."""

from batchrules.authoring import Batched, Family, OpOverload, aten
from batchrules.rules.indexing.indices import checked_index, flat, numel

family = Family("indexing")


@family.rule(aten.take, with_op=True)
def take(op: OpOverload, x: Batched, index: Batched) -> Batched:
    if x.is_shared:
        return Batched(op(x.value, index.move()))
    index = checked_index(index, numel(x), op, x, index, wraps=True)
    places = flat(index).expand(x.batch_size, -1)
    return Batched(flat(x).gather(1, places).view(x.batch_size, *index.shape))


@family.rule(aten.put, aten.put_, with_op=True)
def put(op: OpOverload, x: Batched, index: Batched, source: Batched, accumulate: bool) -> Batched:
    index = checked_index(index, numel(x), op, x, index, source, accumulate, wraps=True)
    rows, places, source_rows = (flat(t).expand(x.batch_size, -1) for t in (x, index, source))
    is_in_place = op is aten.put_.default
    if is_in_place and (x.ndim <= 1 or x.move().is_contiguous()):  # Then ``rows`` is a view.
        (rows.scatter_add_ if accumulate else rows.scatter_)(1, places, source_rows)
        return x
    rows = (rows.scatter_add if accumulate else rows.scatter)(1, places, source_rows)
    result = rows.reshape(x.batch_size, *x.shape)
    return Batched(x.move().copy_(result) if is_in_place else result)
