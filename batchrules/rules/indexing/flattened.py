"""``take`` and ``put``, which index a slice as if it were flattened."""

from batchrules._torch.dispatcher import OpOverload
from batchrules.core.batched import Batched
from batchrules.core.ops import aten, lacking
from batchrules.core.registry import rule_for_each
from batchrules.rules._indices import flat, numel, vetted


@rule_for_each(*lacking(aten.take))
def take(op: OpOverload, x: Batched, index: Batched) -> Batched:
    if x.is_shared:
        return Batched(op(x.value, index.move()))
    index = vetted(index, numel(x), op, x, index, wraps=True)
    places = flat(index).expand(x.batch_size, -1)
    return Batched(flat(x).gather(1, places).view(x.batch_size, *index.shape))


@rule_for_each(*lacking(aten.put, aten.put_))
def put(op: OpOverload, x: Batched, index: Batched, source: Batched, accumulate: bool) -> Batched:
    index = vetted(index, numel(x), op, x, index, source, accumulate, wraps=True)
    rows, places, source_rows = (flat(t).expand(x.batch_size, -1) for t in (x, index, source))
    is_in_place = op is aten.put_.default
    if is_in_place and (x.ndim <= 1 or x.move().is_contiguous()):  # Then ``rows`` is a view.
        (rows.scatter_add_ if accumulate else rows.scatter_)(1, places, source_rows)
        return x
    rows = (rows.scatter_add if accumulate else rows.scatter)(1, places, source_rows)
    result = rows.reshape(x.batch_size, *x.shape)
    return Batched(x.move().copy_(result) if is_in_place else result)
