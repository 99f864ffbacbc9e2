"""``segment_reduce``, whose kernels take leading batch dims."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, aten, map_batched, require

family = Family("indexing")

# What ``scatter_reduce`` calls each reduction, and where it starts.
_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


@family.rule(
    aten.segment_reduce, aten._segment_reduce_backward, with_op=True, takes_empty_batch=True
)
def segment_reduce(op: OpOverload, /, *args: Any, axis: int, **kwargs: Any) -> Batched:
    is_forward = op is aten.segment_reduce.default
    data = args[0 if is_forward else 2]
    axis = data.physical_dim(axis)
    kwargs = map_batched(_dense, kwargs)
    _keep_within_slice(kwargs["lengths"], kwargs["offsets"], data.expand(ndim=1).size(axis))
    if is_forward and data.batch_size == 0:
        kwargs["unsafe"] = True  # The kernel's own check cannot take the least of no lengths.
    elif is_forward and axis == 1 and _can_share(*args, **kwargs):
        return _of_shared_data(data.value, args[1], **kwargs)
    return Batched(op(*map_batched(_dense, args), axis=axis, **kwargs))


def _dense(x: Batched) -> Tensor:
    """The kernels trust the stride even of a dim of size 1."""
    batch = x.expand()
    return batch.contiguous().flatten().view(batch.shape)


def _keep_within_slice(lengths: Tensor | None, offsets: Tensor | None, size: int) -> None:
    """The kernel trusts ``offsets``, and unsafe ``lengths``. It would read the neighbour."""
    if offsets is None and lengths is not None:
        offsets = torch.cumsum(lengths, -1)
    if offsets is not None:
        require((offsets >= 0) & (offsets <= size), "segment_reduce: a segment leaves the data")


def _can_share(data: Batched, reduce: str, *, lengths: Any, offsets: Any, **_: Any) -> bool:
    """An outer derivative needs the op itself, which has its own way with ties."""
    bounds = lengths if offsets is None else offsets
    return (
        data.is_shared
        and reduce in _REDUCTIONS
        and data.ndim > 0
        and data.dtype.is_floating_point
        and not ask.records_grad(data.value)
        and bounds.dtype in (torch.int32, torch.int64)
        and bounds.dim() == 2
        and bounds.size(1) > 0
    )


def _of_shared_data(
    data: Tensor, reduce: str, *, lengths: Any, offsets: Any, unsafe: bool, initial: Any, **_: Any
) -> Batched:
    """The kernel would copy the data for each slice. A scatter reads it where it lies."""
    if offsets is None:
        if not unsafe:
            require(lengths.sum(1) == len(data), "segment_reduce: lengths must cover the data")
        offsets = F.pad(lengths.cumsum(1), (1, 0))
    lengths = offsets.diff()
    require(lengths >= 0, "segment_reduce: a segment has a negative length")
    (size, count), features = offsets.shape, (..., *[None] * (data.dim() - 1))
    rows = torch.arange(len(data), device=data.device).expand(size, -1).contiguous()
    # What precedes the first segment, or follows the last, goes to a spare one.
    segments = torch.searchsorted(offsets.long(), rows, right=True)[features]
    name, neutral = _REDUCTIONS[reduce]
    start = data.new_full(
        (size, count + 1, *data.shape[1:]), neutral if initial is None else initial
    )
    shape = size, *data.shape
    reduced = start.scatter_reduce(1, segments.expand(shape), data.expand(shape), name)[:, 1:-1]
    if reduce == "mean":
        reduced = reduced / (lengths if initial is None else lengths.clamp(min=1))[features]
    return Batched(reduced)
