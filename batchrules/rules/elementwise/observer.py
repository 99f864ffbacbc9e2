"""Fake quantization fused with the observer that tracks the input's range."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    aten,
    merged_for_writing,
    per_sample,
    refuse,
)

family = Family("fake_quantize")


@family.rule(aten._fused_moving_avg_obs_fq_helper, with_op=True)
def observe_rows(op: OpOverload, x: Batched, *args: Any) -> tuple[Batched, ...]:
    """Each slice has an observer of its own, as each row has in the per-row mode."""
    switches, state = args[:2], args[2:6]
    rate, low, high, axis, per_row, symmetric = args[6:]
    if per_row and (axis != 0 or not x.ndim):
        return refuse(op, x, *args)
    count = x.shape[0] if per_row else 1
    if any(buffer.shape.numel() != count for buffer in state):
        raise RuntimeError(
            f"vmap: {op.name()} cannot resize the observer's buffers, which must hold {count} "
            "values each. Call the module once outside vmap first."
        )
    rows = x.expand().reshape(x.batch_size * count, x.shape.numel() // count)
    with contextlib.ExitStack() as stack:
        vectors = (Batched(buffer.move(ndim=1)) for buffer in state)
        merged = [stack.enter_context(merged_for_writing(vector, 0)) for vector in vectors]
        dense = [buffer.contiguous() for buffer in merged]  # The kernel ignores strides.
        results = op(rows, *map(_agreed, switches), *dense, rate, low, high, 0, True, symmetric)
        for buffer, written in zip(merged, dense, strict=True):
            buffer.copy_(written)
    return tuple(Batched(result.reshape(x.batch_size, *x.shape)) for result in results)


@family.rewrite(aten.fused_moving_avg_obs_fake_quant)
def observe_and_quantize(x: Tensor, observes: Tensor, quantizes: Tensor, *args: Any) -> Tensor:
    """An observer that is off may be shared, though the op counts as writing to its buffers."""
    if not ask.under_vmap() or not x.numel():
        return NotImplemented
    observe = aten._fused_moving_avg_obs_fq_helper
    running_min, _, scale, zero_point, _, low, high, axis, per_row, _ = args
    if ask.batch_levels(x) <= ask.batch_levels(running_min) or observes.item():
        return observe(x, observes, quantizes, *args)[0]
    # This derives the scale and the zero point from the observed range.
    shape = [size if per_row and dim == axis else 1 for dim, size in enumerate(x.shape)]
    observe(torch.zeros(shape, dtype=x.dtype, device=x.device), observes, quantizes, *args)
    if not quantizes.item():
        return x.clone()
    if per_row:
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, low, high)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high)


def _agreed(switch: Batched) -> Tensor:
    """The one setting of a switch, which stacking modules batches along with their buffers."""
    if switch.is_shared:
        return switch.value
    return torch.tensor([per_sample(Tensor.item, switch)], device=switch.device)
