"""Branches on which all slices agree, such as ``if (variance < 0).any(): raise ...``.

PyTorch refuses to turn any batched tensor into a Python value. Where every slice would give the
same value, that value is what the loop sees, so these rules return it. They read values: tracing
is left to PyTorch, and on a GPU they wait for the device.
"""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, aten, per_sample, rehearse

family = Family("branches")

_WAY_OUT = (
    "compute both sides and choose with torch.where, or loop over just this part with "
    "batchrules.sequential"
)


@family.rule(
    aten.item, aten._local_scalar_dense, replaces="raises even where all slices agree", with_op=True
)
def item(op: OpOverload, x: Batched) -> Any:
    return _agreed(".item()", _scalars(op, x))


@family.rule(aten.is_nonzero, replaces="raises even where all slices agree")
def is_nonzero(x: Batched) -> Any:
    return _agreed("bool()", _scalars(aten.is_nonzero, x).bool())


@family.rule(aten.equal)
def equal(a: Batched, b: Batched) -> Any:
    if a.shape != b.shape:
        return False
    same = per_sample(lambda a, b: (a == b).all(), a, b)
    return _agreed("torch.equal", same.move())


@family.rule(aten.allclose, replaces="raises even where all slices agree")
def allclose(a: Batched, b: Batched, rtol: float, atol: float, equal_nan: bool) -> Any:
    ndim = max(a.ndim, b.ndim, 1)
    close = torch.isclose(a.expand(ndim=ndim), b.move(ndim=ndim), rtol, atol, equal_nan)
    return _agreed("torch.allclose", close.flatten(1).all(1))


@family.rule(aten._assert_async, with_op=True, takes_empty_batch=True)
def assert_async(op: OpOverload, condition: Batched, *message: str) -> None:
    op(_scalars(aten.is_nonzero, condition).all(), *message)


def _scalars(op: OpOverload, x: Batched) -> Tensor:
    """The one element of each slice."""
    if x.shape.numel() != 1:
        rehearse(op, x)
    return x.move().reshape(x.batch_size)


def _agreed(what: str, per_slice: Tensor) -> Any:
    if not ask.has_values(per_slice):
        return NotImplemented
    return ask.agreed(what, Batched(per_slice), _WAY_OUT)
