"""``softmax`` and ``log_softmax`` over a few classes, which ATen's CPU kernels take one by one."""

from __future__ import annotations

from typing import Any

import torch

from batchrules import native
from batchrules.authoring import Batched, Family, OpOverload, aten, only
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("pointwise")

_WHY = "is many times slower for rows that are shorter than a vector"
# ATen pays for a scalar exponential on each element, so the kernels gain from few of them on.
_IS_LARGE = native.BUILT & only.cpu(0) & only.large(WORTH_PYTHON // 16)
_OF_LOGS = aten._log_softmax.default, aten._log_softmax_backward_data.default


@family.rule(aten._softmax.default, _OF_LOGS[0], replaces=_WHY, with_op=True, when=_IS_LARGE)
def short_softmax(op: OpOverload, x: Batched, dim: int, half_to_float: bool) -> Any:
    if half_to_float or not _suits_kernel(x, dim):
        return NotImplemented
    return Batched(native.softmax.forward(x.move(), op in _OF_LOGS))


@family.rule(
    aten._softmax_backward_data.default, _OF_LOGS[1], replaces=_WHY, with_op=True, when=_IS_LARGE
)
def short_softmax_backward(
    op: OpOverload, grad: Batched, result: Batched, dim: int, dtype: torch.dtype
) -> Any:
    if not (_suits_kernel(grad, dim, result) and (grad.shape, grad.dtype) == (result.shape, dtype)):
        return NotImplemented
    return Batched(native.softmax.backward(grad.expand(), result.expand(), op in _OF_LOGS))


def _suits_kernel(x: Batched, dim: int, *more: Batched) -> bool:
    return (
        x.ndim > 0
        and dim in (-1, x.ndim - 1)
        and x.shape[-1] > 1
        and native.serves_directly(x.value, *(other.value for other in more))
        and native.softmax.fits(x.move())
    )
