"""``segment_reduce``, whose kernels take leading batch dims."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, aten, map_batched, require

family = Family("indexing")


@family.rule(
    aten.segment_reduce, aten._segment_reduce_backward, with_op=True, takes_empty_batch=True
)
def segment_reduce(op: OpOverload, /, *args: Any, axis: int, **kwargs: Any) -> Batched:
    data = args[0 if op is aten.segment_reduce.default else 2]
    axis = data.physical_dim(axis)
    args, kwargs = map_batched(Batched.expand, (args, kwargs))
    _keep_within_slice(kwargs["lengths"], kwargs["offsets"], data.expand(ndim=1).size(axis))
    if "unsafe" in kwargs and data.batch_size == 0:
        kwargs["unsafe"] = True  # The kernel's own check cannot take the least of no lengths.
    return Batched(op(*args, axis=axis, **kwargs))


def _keep_within_slice(lengths: Tensor | None, offsets: Tensor | None, size: int) -> None:
    """The kernel trusts ``offsets``, and unsafe ``lengths``. It would read the neighbour."""
    if offsets is None and lengths is not None:
        offsets = torch.cumsum(lengths, -1)
    if offsets is not None:
        require((offsets >= 0) & (offsets <= size), "segment_reduce: a segment leaves the data")
