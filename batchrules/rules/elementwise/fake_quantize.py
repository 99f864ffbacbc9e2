"""Rounding to a grid that a scale and a zero point define.

Parameters that differ from slice to slice are per-channel parameters, with slices for channels.
"""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, aten, map_tensors, refuse

family = Family("fake_quantize")

family.pointwise(aten.fake_quantize_per_tensor_affine_cachemask)
family.composite(aten.fake_quantize_per_tensor_affine, aten.fake_quantize_per_channel_affine)
family.composite(aten.fake_quantize_per_tensor_affine_cachemask_backward)
family.composite(aten.fake_quantize_per_channel_affine_cachemask_backward)

_PER_CHANNEL = (
    aten.fake_quantize_per_channel_affine_cachemask,
    aten._fake_quantize_learnable_per_channel_affine,
)


@family.rule(*_PER_CHANNEL, with_op=True)
def per_channel(
    op: OpOverload, x: Batched, scale: Batched, zero_point: Batched, axis: int, *args: Any
) -> Any:
    if not (0 <= axis < x.ndim and scale.ndim == zero_point.ndim == 1):
        return refuse(op, x, scale, zero_point, axis, *args)
    if scale.is_shared and zero_point.is_shared:
        results = op(x.move(), scale.value, zero_point.value, x.physical_dim(axis), *args)
        return map_tensors(Batched, results)
    results = op(x.merge(axis), scale.merge(), zero_point.merge(), axis, *args)
    return map_tensors(lambda out: Batched.split(out, axis, x.batch_size).contiguous(), results)


@family.rule(aten._fake_quantize_learnable_per_channel_affine_backward, with_op=True)
def learnable_per_channel_backward(
    op: OpOverload,
    grad: Batched,
    x: Batched,
    scale: Batched,
    zero_point: Batched,
    axis: int,
    *args: Any,
) -> tuple[Batched, ...]:
    if not (0 <= axis < x.ndim and scale.ndim == zero_point.ndim == 1):
        return refuse(op, grad, x, scale, zero_point, axis, *args)
    # Given a vector, the kernel would sum over the channels too.
    grads, values = (operand.merge(axis)[..., None] for operand in (grad, x))
    for_x, *for_parameters = op(grads, values, scale.merge(), zero_point.merge(), axis, *args)
    for_x = Batched.split(for_x[..., 0], axis, x.batch_size).contiguous()
    return for_x, *(Batched.split(sums, 0, x.batch_size) for sums in for_parameters)


@family.rule(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams, with_op=True)
def per_tensor(
    op: OpOverload,
    x: Batched,
    scale: Batched,
    zero_point: Batched,
    enabled: Batched,
    low: int,
    high: int,
) -> tuple[Batched, ...]:
    """The per-channel kernel is no stand-in here: it refuses a zero point that is out of range."""
    parameters = scale, zero_point, enabled
    if all(p.is_shared for p in parameters):
        return tuple(map(Batched, op(x.move(), *(p.value for p in parameters), low, high)))
    if low > high or not x.dtype.is_floating_point or any(p.shape.numel() != 1 for p in parameters):
        return refuse(op, x, *parameters, low, high)
    scales, zero_points, flags = (
        p.move().detach().flatten()[:, None].to(x.device) for p in parameters
    )
    rows, is_off = _rows(x), flags.int() == 0
    rounded, is_inside = _round(rows.detach(), scales.float(), zero_points.int(), low, high)
    if ask.records_grad(rows):  # The gradient passes straight through the rounding.
        rounded = rounded + torch.where(is_inside, rows - rows.detach(), 0)
    return _like(x, torch.where(is_off, rows, rounded)), _like(x, is_inside | is_off)


@family.rule(aten._fake_quantize_learnable_per_tensor_affine, with_op=True)
def learnable_per_tensor(
    op: OpOverload,
    x: Batched,
    scale: Batched,
    zero_point: Batched,
    low: int,
    high: int,
    factor: float,
) -> Batched:
    if scale.is_shared and zero_point.is_shared:
        return Batched(op(x.move(), scale.value, zero_point.value, low, high, factor))
    if low > high or not x.dtype.is_floating_point or not _has_first_values(scale, zero_point):
        return refuse(op, x, scale, zero_point, low, high, factor)
    rows, scales, zero_points = _rows(x), _first(scale).float(), _first(zero_point).float()
    grid = scales.detach()[:, None], zero_points.detach().round().clamp(low, high)[:, None]
    rounded, _ = _round(rows.detach(), *grid, low, high)
    if ask.records_grad(rows, scales, zero_points):
        # The per-channel op has the right derivatives, but sends infinity to the wrong end.
        per_row = aten._fake_quantize_learnable_per_channel_affine
        proxy = per_row(rows, scales, _as_in_backward(zero_points), 0, low, high, factor)
        rounded = rounded + (proxy - proxy.detach())
    return _like(x, rounded)


@family.rule(aten._fake_quantize_learnable_per_tensor_affine_backward, with_op=True)
def learnable_per_tensor_backward(
    op: OpOverload, grad: Batched, x: Batched, scale: Batched, zero_point: Batched, *args: Any
) -> tuple[Batched, Batched, Batched]:
    if not _has_first_values(scale, zero_point):
        return refuse(op, grad, x, scale, zero_point, *args)
    operands = _rows(grad), _rows(x), _first(scale), _as_in_backward(_first(zero_point))
    per_row = aten._fake_quantize_learnable_per_channel_affine_backward
    for_x, for_scale, for_zero_point = per_row(*operands, 0, *args)
    return _like(x, for_x), Batched(for_scale[:, None]), Batched(for_zero_point[:, None])


def _as_in_backward(zero_point: Tensor) -> Tensor:
    """The per-tensor backward has its own way to round a zero point. Gradients pass through."""
    finite = zero_point.nan_to_num()
    return (finite.detach() + 0.5).trunc() + (finite - finite.detach())


def _round(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor]:
    """The nearest values on the grid, and where no clamping was needed. NaN goes to ``low``."""
    levels = (x * scale.reciprocal()).round() + zero_point
    clamped = levels.nan_to_num(low).clamp_(low, high)
    return ((clamped - zero_point).float() * scale).to(x.dtype), clamped == levels


def _rows(x: Batched) -> Tensor:
    return x.expand(ndim=1).flatten(1)


def _like(x: Batched, rows: Tensor) -> Batched:
    return Batched(rows.reshape(x.batch_size, *x.shape))


def _has_first_values(*parameters: Batched) -> bool:
    return all(p.ndim and p.shape[0] and p.shape[1:].numel() == 1 for p in parameters)


def _first(parameter: Batched) -> Tensor:
    """The learnable per-tensor kernels read only the first value of a parameter."""
    return _rows(parameter)[:, 0]
