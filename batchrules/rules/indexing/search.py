"""Looking values up: ``isin``, ``searchsorted``, and ``repeat_interleave``'s index."""

from typing import Any

import torch
from torch import Tensor

from batchrules import native
from batchrules.authoring import Batched, Family, OpOverload, aten, only, rehearse, require
from batchrules.rules.indexing.indices import common_length, filled, flat
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("indexing")

# On the CPU, up to this many test elements, comparing with each beats a binary search.
_FEW = 8

family.pointwise(aten.isin.Tensor_Scalar)


@family.rule(aten.isin.Scalar_Tensor, with_op=True)
def number_is_in(
    op: OpOverload, number: Any, tests: Batched, *, assume_unique: bool, invert: bool
) -> Batched:
    found = torch.isin(flat(tests).detach(), number).any(1)
    return Batched(~found if invert else found)


@family.rule(aten.isin.Tensor_Tensor, with_op=True)
def isin(
    op: OpOverload, x: Batched, tests: Batched, *, assume_unique: bool, invert: bool
) -> Batched:
    torch.isin(*(torch.empty(0, dtype=t.dtype, device=t.device) for t in (x, tests)))  # Refusals.
    dtype = torch.result_type(filled(x, 0), filled(tests, 0))
    elements, candidates = flat(x).detach().to(dtype), flat(tests).detach().to(dtype)
    if candidates.size(1) <= (_FEW if candidates.is_cpu else 1):
        found = (elements[:, None] == candidates[:, :, None]).any(1)
    else:
        found = _search(candidates, elements.expand(x.batch_size, -1))
    return Batched((~found if invert else found).reshape(x.batch_size, *x.shape))


def _search(candidates: Tensor, elements: Tensor) -> Tensor:
    ordered = candidates.contiguous().sort().values
    # NaN sorts last, but would mislead the search. The last candidate needs no comparing.
    keys = ordered[:, :-1]
    if keys.is_floating_point():
        keys = keys.masked_fill(keys.isnan(), torch.inf)
    places = torch.searchsorted(keys.squeeze(0).contiguous(), elements.contiguous())
    return ordered.expand(elements.size(0), -1).gather(1, places) == elements


@family.rule(aten.searchsorted.Scalar, with_op=True)
def searchsorted(
    op: OpOverload, sequence: Batched, number: Any, *, sorter: Batched | None, **options: Any
) -> Batched:
    if sequence.ndim != 1:
        rehearse(op, sequence, number, sorter=sorter, **options)
    rows = sequence.expand().contiguous()
    exact = torch.float64 if isinstance(number, float) else None
    numbers = torch.full((sequence.batch_size, 1), number, dtype=exact, device=rows.device)
    numbers = numbers.to(torch.result_type(rows, number))
    order = None if sorter is None else sorter.expand().contiguous()
    return Batched(torch.searchsorted(rows, numbers, sorter=order, **options)[:, 0])


@family.rule(
    aten.searchsorted.Tensor,
    replaces="is several times slower among few edges on the CPU",
    when=native.BUILT & only.large(WORTH_PYTHON) & only.cpu("self"),
)
def search_few_edges(
    edges: Batched, x: Batched, *, out_int32: bool, right: bool, side: str | None, sorter: Any
) -> Any:
    is_plain = side in (None, "right") or (side == "left" and not right)
    if edges.ndim != 1 or sorter is not None or not is_plain:
        return NotImplemented
    places = native.search.searchsorted(edges.move(), flat(x), right or side == "right")
    if places is None:
        return NotImplemented
    return Batched((places.int() if out_int32 else places).view(x.batch_size, *x.shape))


@family.rule(
    aten.repeat_interleave.Tensor,
    replaces="accepts repeats that fall short of output_size, and cannot do without it",
    with_op=True,
    takes_empty_batch=True,
)
def repeat_interleave(op: OpOverload, repeats: Batched, *, output_size: int | None) -> Batched:
    rehearse(op, repeats, output_size=0)
    counts = repeats.move()
    if not counts.numel():
        size = (output_size or 0) if repeats.shape[0] else 0
        return Batched(counts.new_empty(repeats.batch_size, size))
    require(counts.amin(1) >= 0, "repeats can not be negative")
    ends = counts.cumsum(1)
    if output_size is None:
        output_size = common_length(Batched(ends[:, -1]), "repeat_interleave", "pass output_size")
    require(ends[:, -1] == output_size, "repeat_interleave: repeats must add up to output_size")
    # The index goes up by one wherever a run ends.
    steps = counts.new_zeros(repeats.batch_size, output_size + 1)
    steps.scatter_add_(1, ends, counts.new_ones(()).expand_as(ends))
    return Batched(steps[:, :-1].cumsum(1, dtype=repeats.dtype))
