"""Convolutions in one or two axes. They are no ops, and take what ``serves_directly`` accepts.

Each tensor is ATen's with the batch in front, where a size of 1 broadcasts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from batchrules.native import library
from batchrules.native.op import batch_of, dense_rows

# The stride, the padding and the dilation, each with one entry per axis.
Options = Sequence[Sequence[int]]

# Kept in step with ``cpp/convolution.cpp``.
MOST_TAPS = 128
_WIDEST_VECTOR = 16


def places(sides: Sequence[int], size: Sequence[int], options: Options) -> tuple[int, ...]:
    """The result's sides."""
    axes = zip(sides, size, *options, strict=True)
    return tuple((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes)


def forward(image: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """A negative padding crops."""
    bias = weight.new_zeros(1, weight.size(1)) if bias is None else bias
    sides = _checked_places(image, weight.shape[3:], options)
    batch = batch_of(image, weight, bias)
    _require(weight.size(2) == image.size(2) and bias.shape[1:] == weight.shape[1:2])
    _require(image.dtype == weight.dtype == bias.dtype)
    out = image.new_empty(batch, image.size(1), weight.size(1), *sides)
    if out.numel():
        result, image, weight = map(_in_two_axes, (out, image, weight.contiguous()))
        layout = _layout(result, image, weight, options, batch * image.size(1))
        shared = weight[:, None], bias.contiguous()[:, None]
        library.call("convolution", result, image, *shared, *layout)
    return out


def image_gradient(grad: Tensor, weight: Tensor, options: Options) -> Tensor:
    """For a stride of 1, where it is a convolution with the mirrored weight."""
    stride, padding, dilation = options
    _require(set(stride) == {1})
    axes = zip(weight.shape[3:], padding, dilation, strict=True)
    rest = [gap * (size - 1) - pad for size, pad, gap in axes]
    mirrored = weight.transpose(1, 2).flip(list(range(3, weight.dim())))
    return forward(grad, mirrored, None, (stride, rest, dilation))


def weight_gradient(grad: Tensor, image: Tensor, size: Sequence[int], options: Options) -> Tensor:
    """One for each slice, of a kernel of this ``size``."""
    _require(grad.shape[3:] == _checked_places(image, size, options))
    _require(grad.size(1) == image.size(1) and grad.dtype == image.dtype)
    batch = batch_of(grad, image)
    out = image.new_empty(batch, grad.size(2), image.size(2), *size)
    if out.numel():
        result, grad, image = map(_in_two_axes, (out, grad, image))
        layout = _layout(grad, image, result, options, batch)
        library.call("convolution_weight_backward", result, grad, image, *layout)
    return out


def _checked_places(image: Tensor, size: Sequence[int], options: Options) -> tuple[int, ...]:
    stride, _, dilation = options
    _require(image.dim() - 3 == len(size) in (1, 2) and math.prod(size) <= MOST_TAPS)
    _require(min(*stride, *dilation, *size) > 0)
    sides = places(image.shape[3:], size, options)
    _require(min(sides) > 0)
    return sides


def _require(condition: bool) -> None:
    if not condition:
        raise RuntimeError("these are not the operands of a convolution that the kernels take")


def _in_two_axes(x: Tensor) -> Tensor:
    return dense_rows(x if x.dim() == 5 else x.unsqueeze(3))


def _layout(
    output: Tensor, image: Tensor, weight: Tensor, options: Options, slices: int
) -> tuple[Tensor, tuple[int, ...]]:
    """Each thread's ``Planes``, and the ``Window``."""
    stride, padding, dilation = (
        (neutral, *values)[-2:] for neutral, values in zip((1, 0, 1), options, strict=True)
    )
    axes = zip(weight.shape[3:], stride, dilation, strict=True)
    below, beside = ((size - 1) * gap // step for size, step, gap in axes)
    rows, columns = output.size(3), output.size(4) + -output.size(4) % _WIDEST_VECTOR
    tasks = min(slices, torch.get_num_threads())
    planes = image.new_zeros(tasks, image.size(2), *stride, rows + below, columns + beside)
    return planes, (*stride, *padding, *dilation)
