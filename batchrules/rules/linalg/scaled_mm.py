"""Products of float8 matrices, scaled as a whole or row by row."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    aten,
    map_batched,
    operands_of,
    per_sample,
)

family = Family("scaled_mm")

# The values of ``torch.nn.functional.ScalingType`` for one scale a tensor, and one a row.
_PLAIN_RECIPES = ([0], [1])


@family.rule(aten._scaled_mm, with_op=True)
def scaled_mm(
    op: OpOverload,
    a: Batched,
    b: Batched,
    scale_a: Batched,
    scale_b: Batched,
    bias: Batched | None,
    scale_result: Batched | None,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
) -> Any:
    if scale_a.dtype != torch.float32 or not _scales_whole_rows(a, b, scale_a, scale_b):
        return NotImplemented
    rest = (b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum)
    divisor = scale_result if out_dtype is not None and out_dtype.itemsize == 1 else None
    return _scaled_product(op, a, rest, (b, scale_a, scale_b, bias, divisor))


@family.rule(aten._scaled_mm_v2, with_op=True)
def scaled_mm_v2(op: OpOverload, a: Batched, *rest: Any) -> Any:
    b, scales_a, recipe_a, _, scales_b, recipe_b, _, bias, _, contraction_dim, _ = rest
    if recipe_a not in _PLAIN_RECIPES or recipe_b not in _PLAIN_RECIPES or contraction_dim:
        return NotImplemented
    return _scaled_product(op, a, rest, (b, scales_a[0], scales_b[0], bias, None))


def _scales_whole_rows(a: Batched, b: Batched, scale_a: Batched, scale_b: Batched) -> bool:
    """As opposed to blocks, whose layouts are the GPU kernels' own."""
    has_blocks_a = scale_a.shape.numel() != 1 and scale_a.shape != (*a.shape[:1], 1)
    has_blocks_b = scale_b.shape.numel() != 1 and scale_b.shape != (1, *b.shape[1:])
    return not (has_blocks_a or has_blocks_b)


def _scaled_product(
    op: OpOverload, a: Batched, rest: tuple[Any, ...], factors: tuple[Any, ...]
) -> Batched:
    """Where only ``a`` is batched and has one scale, its slices are more rows for the kernel.

    The kernel takes nothing else in batches, so the other cases are computed in float32.
    """
    is_alone = all(operand.is_shared for operand in operands_of(rest))
    if is_alone and a.ndim == 2 and factors[1].shape.numel() == 1:
        rows = op(a.merge().contiguous(), *map_batched(lambda x: x.value, rest))
        return Batched.split(rows, 0, a.batch_size)
    # One slice shows the result's dtype, and whether the op takes these arguments.
    left, right, *others = map_batched(lambda x: x.move()[0].contiguous(), (a, *rest))
    if right.dim() == 2:  # The GPU kernels take it by columns, which a slice may no longer be.
        right = right.T.contiguous().T
    dtype = op(left, right, *others).dtype
    return per_sample(_dequantized_product, a, *factors, dtype)


def _dequantized_product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    divisor: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    product = (a.float() @ b.float()) * scale_a.flatten()[:, None] * scale_b.flatten()
    if bias is not None:
        product = product + bias
    if divisor is not None:
        product = product / divisor.reshape(())
    return product.to(dtype)
