"""The channels-last formats, which PyTorch's rules refuse, or apply to the whole batch."""

from typing import Any

import torch

from batchrules.authoring import Batched, Family, OpOverload, aten, only, refuse

family = Family("memory_format")

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


@family.rule(
    aten._to_copy,
    aten.clone,
    aten.empty_like,
    aten.full_like,
    aten.ones_like,
    aten.zeros_like,
    replaces="refuses channels-last, or applies it to the whole batch",
    with_op=True,
    when=only.equal("memory_format", *_RANKS),
)
def channels_last(op: OpOverload, x: Batched, *args: Any, memory_format: Any, **kwargs: Any) -> Any:
    if x.ndim != _RANKS[memory_format]:
        return refuse(op, x, *args, memory_format=memory_format, **kwargs)
    channels = x.physical_dim(1)
    last = x.move().movedim(channels, -1)
    dense = op(last, *args, memory_format=torch.contiguous_format, **kwargs)
    return Batched(dense.movedim(-1, channels))


@family.rule(aten.as_strided_)
def as_strided_(x: Batched, size: list[int], stride: list[int], offset: int | None) -> None:
    """Global pooling marks its result as channels-last by the strides of its dims of size 1.

    Those address nothing, so there is nothing to do.
    """
    first = x.move()[0]
    is_same = (
        tuple(size) == x.shape
        and len(stride) == len(size)
        and offset in (None, first.storage_offset())
        and all(n == 1 or a == b for n, a, b in zip(size, stride, first.stride(), strict=True))
    )
    if not is_same and (x.shape.numel() or tuple(size) != x.shape):
        raise RuntimeError(
            "vmap: as_strided_ cannot change the shape or the strides of a batched tensor in "
            "place. Use as_strided, and the tensor that it returns."
        )
