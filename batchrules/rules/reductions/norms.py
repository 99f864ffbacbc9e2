"""Reductions and norms that PyTorch has no rule for."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from batchrules.authoring import Batched, Family, OpOverload, ask, assign, aten, only, refuse

family = Family("reductions")

# What renorm adds to a norm before it divides by it.
_RENORM_EPSILON = 1e-7


@family.rule(aten.hash_tensor)
def hash_tensor(x: Batched, dims: list[int], *, keepdim: bool, mode: int) -> Batched:
    hashes = aten.hash_tensor(
        x.move(ndim=1), _reduced(x, dims), keepdim=_keeps(x, keepdim), mode=mode
    )
    return Batched(hashes)


@family.per_sample_rule(aten.count_nonzero.default)
def count_nonzero(x: Tensor, dim: int | None) -> Tensor:
    return aten.count_nonzero.dim_IntList(x, [] if dim is None else [dim])


@family.rule(aten.norm.ScalarOpt_dim_dtype, aten.linalg__powsum, with_op=True)
def norm(
    op: OpOverload, x: Batched, p: Number, dims: list[int] | None, keepdim: bool, **dtype: Any
) -> Batched:
    return Batched(op(x.move(ndim=1), p, _reduced(x, dims), _keeps(x, keepdim), **dtype))


@family.rule(aten.norm.ScalarOpt_dtype)
def whole_norm(x: Batched, p: Number, *, dtype: torch.dtype) -> Batched:
    return norm(aten.norm.ScalarOpt_dim_dtype, x, p, None, False, dtype=dtype)


def _reduced(x: Batched, dims: list[int] | None) -> list[int]:
    """Where ``dims`` lie in ``x.move(ndim=1)``. No dims means all of them."""
    return [x.physical_dim(dim) for dim in dims or range(max(x.ndim, 1))]


def _keeps(x: Batched, keepdim: bool) -> bool:
    return keepdim and x.ndim > 0


@family.rule(aten.renorm, aten.renorm_, with_op=True)
def renorm(op: OpOverload, x: Batched, p: float, dim: int, limit: float) -> Batched:
    """Merging the batch into ``dim`` would copy it twice, so this scales it where it lies."""
    is_inexact = x.dtype.is_floating_point or x.dtype.is_complex
    is_real = not (isinstance(p, complex) or isinstance(limit, complex))
    if not (x.ndim > 1 and is_inexact and is_real and p > 0 and limit >= 0):
        return refuse(op, x, p, dim, limit)
    batch, kept = x.move(), x.physical_dim(dim)
    others = [other for other in _reduced(x, None) if other != kept]
    if op is aten.renorm.default:
        return Batched((batch * _shrinkage(batch, p, others, limit)).to(x.dtype)).contiguous()
    # The norm's derivative needs the values that are about to be overwritten.
    before = batch.clone() if ask.records_grad(batch) else batch
    return Batched(batch.mul_(_shrinkage(before, p, others, limit)))


def _shrinkage(x: Tensor, p: float, dims: list[int], limit: float) -> Tensor:
    # In half precision, the CPU kernel takes the norm as it is, and others widen it.
    dtype = None if x.is_cpu else torch.promote_types(x.dtype, torch.float32)
    norms = torch.linalg.vector_norm(x, p, dims, keepdim=True, dtype=dtype)
    is_long = norms > limit
    return torch.where(is_long, limit / (norms.where(is_long, 1) + _RENORM_EPSILON), 1)


@family.rewrite(
    aten.renorm.default,
    aten.renorm_.default,
    with_op=True,
    when=only.dtype(0, torch.float16, torch.bfloat16),
)
def renorm_with_tangent(op: OpOverload, x: Tensor, *options: Any) -> Any:
    """PyTorch gives a half-precision result a float32 tangent."""
    if not ask.has_tangent(x):
        return NotImplemented
    result = x.float().renorm(*options).to(x.dtype)
    return assign(x, result) if ask.writes(op) else result
