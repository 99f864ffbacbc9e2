"""``grid_sample`` in ordinary ops: a weighted sum of the pixels around each position.

On a pixel border, the cell and the slope are those that PyTorch's backward kernels choose.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

BILINEAR, NEAREST, BICUBIC = MODES = range(3)
ZEROS, BORDER, REFLECTION = PADDINGS = range(3)

_A = -0.75
# Each pixel's weight as a polynomial in the position within the cell: one column per pixel, and
# one row per power, highest first.
_POLYNOMIALS = {
    NEAREST: [[1.0]],
    BILINEAR: [[-1.0, 1.0], [1.0, 0.0]],
    BICUBIC: [
        [_A, _A + 2, -_A - 2, -_A],
        [-2 * _A, -_A - 3, 2 * _A + 3, _A],
        [_A, 0.0, -_A, 0.0],
        [0.0, 1.0, 0.0, 0.0],
    ],
}


class _Taps(NamedTuple):
    """The pixels that each position reads. Every field is (N, pixels, positions)."""

    indices: Tensor
    weights: Tensor
    are_outside: Tensor


def interpolate(
    image: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    count, channels, *sizes = image.shape
    precise = torch.promote_types(grid.dtype, torch.float32)
    # A grid holds x first, and an image has it last.
    coordinates = grid.flatten(1, -2).to(precise).unsqueeze(1).unbind(-1)[::-1]
    # A position on a pixel border falls into the same cell only if it is rounded the same way.
    rounds_once = len(sizes) == 2 or grid.device.type != "cpu"
    taps, *later_axes = (
        _axis_taps(coordinate, size, mode, padding, align_corners, rounds_once)
        for coordinate, size in zip(coordinates, sizes, strict=True)
    )
    for axis, size in zip(later_axes, sizes[1:], strict=True):
        taps = _product(taps, axis, size)

    # Unlike gather, indexing gives an image that a vmap shares one gradient, not one per slice.
    each = functools.partial(torch.arange, device=image.device)
    pixels = image.flatten(2)[
        each(count)[:, None, None, None], each(channels)[:, None, None], taps.indices.unsqueeze(1)
    ]
    pixels = pixels.masked_fill(taps.are_outside.unsqueeze(1), 0)
    # The weights add up to 1. Taking a pixel off first keeps an offset from cancelling in slopes.
    nearest = taps.weights.detach().argmax(1, keepdim=True).unsqueeze(1)
    offset = pixels.detach().gather(2, nearest.expand(-1, channels, -1, -1))
    offset = offset.nan_to_num(0, 0, 0).to(precise)
    sampled = ((pixels - offset) * taps.weights.unsqueeze(1)).sum(2) + offset.squeeze(2)
    return sampled.to(image.dtype).unflatten(2, grid.shape[1:-1])


def _axis_taps(
    coordinate: Tensor, size: int, mode: int, padding: int, align_corners: bool, rounds_once: bool
) -> _Taps:
    """The position is piecewise linear in the coordinate, so only its slope is differentiated."""
    fixed = coordinate.detach()
    scale = (size - 1 if align_corners else size) / 2
    start = torch.full_like(fixed, 0 if align_corners else -0.5)
    position = start.add(fixed + 1, alpha=scale) if rounds_once else start + (fixed + 1) * scale
    slope = torch.full_like(position, scale)
    step = coordinate - fixed
    if mode != BICUBIC and padding != ZEROS:  # Bicubic pads each pixel instead of the position.
        position, direction = _pad(position, size, padding, align_corners)
        # A clamped position does not move. A slope of 0 alone would let a pixel's NaN through.
        slope, step = slope * direction, step.where(direction != 0, step.detach())
    cell = position.round() if mode == NEAREST else position.floor()
    within = torch.addcmul(position - cell, slope, step)

    polynomials = torch.tensor(_POLYNOMIALS[mode], dtype=fixed.dtype, device=fixed.device)
    highest, *lower = polynomials.unsqueeze(-1).unbind()
    weights = highest.expand(len(fixed), -1, fixed.size(-1))
    for coefficients in lower:
        weights = torch.addcmul(coefficients, weights, within)

    pixels = cell + torch.arange(len(highest), device=cell.device).unsqueeze(-1)
    if mode == BICUBIC:
        pixels = pixels - 1
        if padding != ZEROS:
            pixels, _ = _pad(pixels, size, padding, align_corners)
    inside = pixels.nan_to_num().clamp(0, size - 1)
    return _Taps(inside.long(), weights, inside != pixels)


def _pad(position: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Where a position outside the image reads, and which way that moves with it: 1, -1 or 0."""
    direction: Tensor | int = 1
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == REFLECTION and span:
        distance = position - low
        folded = distance.abs().fmod(2 * span)
        is_returning = folded > span
        position = torch.where(is_returning, 2 * span - folded, folded) + low
        direction = torch.where(is_returning ^ (distance < 0), -1, 1)
    return position.clamp(0, size - 1), direction * ((position > 0) & (position < size - 1))


def _product(outer: _Taps, inner: _Taps, inner_size: int) -> _Taps:
    """Every pair of a pixel along the outer axes and one along the next."""
    a, b = (_Taps(*(x.unsqueeze(dim) for x in taps)) for taps, dim in ((outer, 2), (inner, 1)))
    pairs = a.indices * inner_size + b.indices, a.weights * b.weights, a.are_outside | b.are_outside
    return _Taps(*(x.flatten(1, 2) for x in pairs))
