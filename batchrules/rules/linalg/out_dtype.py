"""Products with an ``out_dtype``, which only accelerators have."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, aten, rehearse

family = Family("matmul")

family.merges_into_first_dim(aten.bmm.dtype)


@family.rule(aten.mm.dtype, with_op=True)
def mm(op: OpOverload, a: Batched, b: Batched, out_dtype: torch.dtype) -> Batched:
    if (a.ndim, b.ndim) != (2, 2):
        rehearse(op, a, b, out_dtype)
    if b.is_shared:
        return Batched.split(op(a.merge(), b.value, out_dtype), 0, a.batch_size)
    return Batched(aten.bmm.dtype(a.expand(), b.expand(), out_dtype))


@family.per_sample_rule(aten.addmm.dtype, aten.baddbmm.dtype)
def add_product(
    x: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype, *, beta: Any, alpha: Any
) -> Tensor:
    wide = torch.promote_types(out_dtype, torch.float32)
    product = (aten.mm if a.dim() == 2 else aten.bmm).dtype(a, b, wide) * alpha
    addend = x.expand(product.shape)
    return (product.add(addend, alpha=beta) if beta else product).to(out_dtype)
