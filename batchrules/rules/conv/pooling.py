"""Fractional max pooling and unpooling. Their indices count within one plane, so planes merge."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    aten,
    merge_first_dim,
    only,
    refuse,
)

family = Family("pooling")

family.merges_into_first_dim(aten.max_unpool2d, aten.max_unpool3d)


@family.rule(aten.fractional_max_pool2d, aten.fractional_max_pool3d, with_op=True)
def fractional_max_pool(
    op: OpOverload, x: Batched, kernel: list[int], output_size: list[int], samples: Batched
) -> tuple[Batched, ...]:
    """``samples`` has a row per image, even for a lone image, and may have rows to spare."""
    is_lone = x.ndim == len(kernel) + 1
    images = 1 if is_lone or not x.ndim else x.shape[0]
    if not (is_lone or x.ndim == len(kernel) + 2) or samples.ndim != 3 or samples.shape[0] < images:
        return refuse(op, x, kernel, output_size, samples)
    rows = samples.expand()[:, :images].flatten(0, 1)
    if is_lone:
        return tuple(map(Batched, op(x.expand(), kernel, output_size, rows)))
    return tuple(
        Batched.split(out, 0, x.batch_size) for out in op(x.merge(), kernel, output_size, rows)
    )


@family.rule(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward, with_op=True)
def fractional_max_pool_backward(op: OpOverload, *args: Any) -> Batched:
    """The kernel reads ``indices`` as if they were dense, and does not check that they are."""
    *others, indices = args
    return merge_first_dim(op, *others, Batched(indices.expand().contiguous()))


@family.rewrite(aten.max_unpool2d, aten.max_unpool3d, with_op=True)
def max_unpool(op: OpOverload, x: Tensor, indices: Tensor, *args: Any) -> Tensor:
    """The derivative puts the gradient in the memory format of ``indices``, which vmap refuses."""
    return op(x, _row_major(indices), *args) if _is_channels_last(indices) else NotImplemented


@family.rewrite(
    aten.max_pool2d_with_indices_backward,
    aten.max_pool3d_with_indices_backward,
    with_op=True,
    when=only.beyond_one_reverse_pass,
)
def max_pool_backward(op: OpOverload, *args: Any) -> Tensor:
    """Its derivative is that of ``max_unpool``, and has the same fault."""
    *others, indices = args
    if not (_is_channels_last(indices) and ask.beyond_one_reverse_pass()):
        return NotImplemented
    return op(*others, _row_major(indices))


def _is_channels_last(x: Tensor) -> bool:
    """Errs towards yes. Under vmap, ``is_contiguous`` does not take a memory format."""
    return x.dim() in (4, 5) and x.stride(1) <= x.stride(-1)


def _row_major(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
