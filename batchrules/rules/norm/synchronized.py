"""The backward of ``nn.SyncBatchNorm``, for batched cotangents. The batch is more channels."""

from typing import Any

from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, aten, map_batched, refuse

family = Family("batch_norm")


@family.rule(aten.batch_norm_backward_reduce, with_op=True)
def channel_sums(op: OpOverload, grad: Batched, x: Batched, *args: Any) -> Any:
    if not _fit(grad, x, *args[:3]):
        return refuse(op, grad, x, *args)
    sums = op(_channels(grad), _channels(x), *map_batched(_vector, args))
    return tuple(None if s is None else Batched.split(s, 0, x.batch_size) for s in sums)


@family.rule(aten.batch_norm_backward_elemt, with_op=True)
def input_gradient(op: OpOverload, grad: Batched, x: Batched, *args: Any) -> Any:
    *vectors, counts = args
    if not (counts.is_shared and _fit(grad, x, *vectors)):
        return refuse(op, grad, x, *args)
    merged = op(_channels(grad), _channels(x), *map_batched(_vector, vectors), counts.value)
    return Batched.split(merged, 1, x.batch_size).contiguous()


def _fit(grad: Batched, x: Batched, *vectors: Batched | None) -> bool:
    is_per_channel = all(v is None or v.shape == x.shape[1:2] for v in vectors)
    return x.ndim > 1 and grad.shape == x.shape and is_per_channel


def _channels(x: Batched) -> Tensor:
    """The kernels choose by the cotangent's layout, and take the input's to be the same."""
    return x.merge(1).contiguous()


def _vector(per_channel: Batched) -> Tensor:
    return per_channel.merge().contiguous()
