"""Which pixels a convolution's kernel sees, at each of its positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Axis(NamedTuple):
    pixels: int
    positions: int
    # Without those at either end that see nothing but padding. Their gradient is zero.
    taps: range
    stride: int
    padding: int
    dilation: int


def axes(
    pixels: Sequence[int], positions: Sequence[int], kernel: Sequence[int], *window: Sequence[int]
) -> list[Axis]:
    """``window`` is the stride, the padding and the dilation, each per axis or one for all."""
    found = []
    columns = zip(pixels, positions, kernel, *map(itertools.cycle, window), strict=False)
    for length, count, size, stride, padding, dilation in columns:
        first = max(0, -(((count - 1) * stride - padding) // dilation))
        last = min(size - 1, (length - 1 + padding) // dilation)
        found.append(Axis(length, count, range(first, last + 1), stride, padding, dilation))
    return found


def pixel_numbers(images: int, axes: Sequence[Axis], device: torch.device) -> Tensor:
    """Of shape (positions, taps). The padding's number comes after all the pixels'."""
    sizes = (images, *(axis.pixels for axis in axes))
    numbers = torch.arange(math.prod(sizes), device=device).view(sizes)
    sides = [axis.padding for axis in reversed(axes) for _ in range(2)]
    numbers = F.pad(numbers, sides, value=math.prod(sizes)).contiguous()
    steps = list(zip(axes, numbers.stride()[1:], strict=True))
    counts = [len(axis.taps) for axis in axes]
    return numbers.as_strided(
        (images, *(axis.positions for axis in axes), *counts),
        (
            numbers.stride(0),
            *(axis.stride * step for axis, step in steps),
            *(axis.dilation * step for axis, step in steps),
        ),
        sum(axis.taps.start * axis.dilation * step for axis, step in steps),
    ).reshape(-1, math.prod(counts))
