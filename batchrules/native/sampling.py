"""Bilinear and trilinear ``grid_sample``. Each gradient has an op of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules.core.ops import aten
from batchrules.native import layout
from batchrules.native.op import Gradients, Op, Shape, over_slices

_BILINEAR = 0
_PADDINGS = range(3)
# Up to here float32 can count pixels.
_LONGEST_SIDE = 2**24

# Reading vectors of channels breaks even here, with the copy that lays them out. In 3-d that copy
# gains nothing. ``python -m tools.benchmark --sampling`` is the sweep.
_WIDE_CHANNELS, _POINTS_PER_PIXEL = 16, 2

# Three or four channels are read as one run, from a copy that pads each pixel to four. That takes
# this many points to a pixel, and in all. Kept in step with ``cpp/tile.h``.
_PACKED_CHANNELS, _POINTS_PER_PACKED_PIXEL, _MANY_POINTS = (3, 4), 4, 1 << 16

# Up to here, slices that share both the image and the grid share the derivatives too. Kept in step
# with ``cpp/grid_sample.cpp``.
KEPT_CHANNELS = 8

_OPTIONS = "int padding, bool align_corners"


def can_sample(pixels: Sequence[int], interpolation: int, padding: int) -> bool:
    is_supported = interpolation == _BILINEAR and padding in _PADDINGS
    return is_supported and all(0 < side <= _LONGEST_SIDE for side in pixels)


def reads_by_channels(image: Tensor, grid: Tensor) -> bool:
    """Whether the image has many channels, and they lie side by side or are worth laying so."""
    axes = grid.size(-1)
    channels = image.size(-axes - 1)
    if not all(isinstance(size, int) for size in (*image.shape, *grid.shape)):
        return False  # One traced graph has to serve all sizes.
    if channels < _WIDE_CHANNELS or image.stride(-axes - 1) == 1:
        return channels >= _WIDE_CHANNELS
    if axes == 3:
        return False
    return _points(image, grid) * channels >= _POINTS_PER_PIXEL * image.numel()


def reads_packed(image: Tensor, grid: Tensor) -> bool:
    """Whether the image has a colour's channels, and is read enough to be worth packing."""
    if not all(isinstance(size, int) for size in (*image.shape, *grid.shape)):
        return False
    if grid.size(-1) != 2 or image.size(-3) not in _PACKED_CHANNELS or image.size(-1) < 2:
        return False
    pixels = image.numel() // image.size(-3)
    return _points(image, grid) >= max(_POINTS_PER_PACKED_PIXEL * pixels, _MANY_POINTS)


def _points(image: Tensor, grid: Tensor) -> int:
    first = -grid.size(-1) - 1
    return math.prod((*map(max, image.shape[:first], grid.shape[:first]), *grid.shape[first:-1]))


class _SamplingOp(Op):
    def samples_shape(self, image: Sequence[int], grid: Tensor, padding: int) -> Shape:
        """Checks one slice of a call, ``[N, C, *pixels]`` by ``[N, *points, axes]``."""
        count, channels, *pixels = image
        self.require(grid.size(-len(image)) == count, f"grids for {count} images", grid)
        if not can_sample(pixels, _BILINEAR, padding):
            raise RuntimeError(f"{self.name} cannot sample {pixels} pixels with padding {padding}")
        return count, channels, *grid.shape[1 - len(image) : -1]

    def slice_ndim(self, grid: Tensor) -> int:
        self.require(grid.dim() > 0 and grid.size(-1) in (2, 3), "2 or 3 coordinates", grid)
        return 4 if grid.size(-1) == 2 else 5


class _GridSample(_SamplingOp):
    schema = f"grid_sample(Tensor image, Tensor grid, {_OPTIONS}) -> Tensor"

    def shape(self, image: Tensor, grid: Tensor, padding: int, align_corners: bool) -> Shape:
        ndim = self.slice_ndim(grid)
        batch = self.leading((image, ndim), (grid, ndim))
        return *batch, *self.samples_shape(image.shape[-ndim:], grid, padding)

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        image, grid, *options = args
        return _flat_samples(out, grid), _laid_out(image, grid), _flat_grid(grid), *options

    def reference(self, image: Tensor, grid: Tensor, *options: Any) -> Tensor:
        ndim = self.slice_ndim(grid)
        sample = aten.grid_sampler_2d if ndim == 4 else aten.grid_sampler_3d
        return over_slices(
            lambda *tensors: sample(*tensors, _BILINEAR, *options), grid.dim() - ndim, image, grid
        )

    def gradients(self, wanted: Sequence[bool], cotangent: Tensor, *args: Any) -> Gradients:
        image, grid, *options = args
        return (
            image_gradient(cotangent, image, grid, *options) if wanted[0] else None,
            grid_gradient(cotangent, image, grid, *options) if wanted[1] else None,
        )


class _GridGradient(_SamplingOp):
    schema = (
        f"grid_sample_grid_backward(Tensor grad, Tensor image, Tensor grid, {_OPTIONS}) -> Tensor"
    )

    def shape(self, grad: Tensor, image: Tensor, grid: Tensor, padding: int, _: bool) -> Shape:
        ndim = self.slice_ndim(grid)
        batch = self.leading((grad, ndim), (image, ndim), (grid, ndim))
        fit = grad.shape[-ndim:] == self.samples_shape(image.shape[-ndim:], grid, padding)
        self.require(fit, "one gradient per sample", grad, image, grid)
        return *batch, *grid.shape[-ndim:]

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        grad, image, grid, *options = args
        image = _laid_out(image, grid)
        return _flat_grid(out), _flat_samples(grad, grid), image, _flat_grid(grid), *options

    def reference(self, grad: Tensor, image: Tensor, grid: Tensor, *options: Any) -> Tensor:
        return _aten_gradient(1, grad, image, grid, *options)


class _GridTangent(_SamplingOp):
    """The derivative of the samples as the grid moves along ``step``."""

    schema = f"grid_sample_tangent(Tensor image, Tensor grid, Tensor step, {_OPTIONS}) -> Tensor"

    def shape(self, image: Tensor, grid: Tensor, step: Tensor, padding: int, _: bool) -> Shape:
        ndim = self.slice_ndim(grid)
        batch = self.leading((image, ndim), (grid, ndim), (step, ndim))
        self.require(step.shape[-ndim:] == grid.shape[-ndim:], "one step per point", grid, step)
        return *batch, *self.samples_shape(image.shape[-ndim:], grid, padding)

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        image, grid, step, *options = args
        return _flat_samples(out, grid), image, _flat_grid(grid), _flat_grid(step), *options

    def reference(self, image: Tensor, grid: Tensor, step: Tensor, *options: Any) -> Tensor:
        """The grid's gradient sums over the channels, so they become the first leading dim."""
        dim = 1 - self.slice_ndim(grid)
        ones = grid.new_ones(grid.shape[:-1]).unsqueeze(dim)
        channels = image.unsqueeze(dim).movedim(dim - 1, 0)
        slopes = _aten_gradient(1, ones[None], channels, grid[None], *options)
        return (slopes * step).sum(-1).movedim(0, dim).contiguous()


class _ImageGradient(_SamplingOp):
    """The result has size 1 in the leading dims that are ``summed``, counted from the end."""

    schema = (
        "grid_sample_image_backward"
        f"(Tensor grad, Tensor grid, SymInt[] pixels, int[] summed, {_OPTIONS}) -> Tensor"
    )

    def shape(
        self,
        grad: Tensor,
        grid: Tensor,
        pixels: list[int],
        summed: list[int],
        padding: int,
        _: bool,
    ) -> Shape:
        ndim = self.slice_ndim(grid)
        batch = self.leading((grad, ndim), (grid, ndim))
        image = (*grad.shape[-ndim : 2 - ndim], *pixels)
        fit = len(image) == ndim and grad.shape[-ndim:] == self.samples_shape(image, grid, padding)
        self.require(fit, "one gradient per sample", grad, grid)
        return *(1 if dim in summed else n for dim, n in enumerate(batch, -grad.dim())), *image

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        grad, grid, pixels, _, *options = args
        slices = range(-grad.dim(), -len(pixels) - 1)
        terms = tuple(max(grad.size(d), grid.size(d)) if out.size(d) == 1 else 1 for d in slices)
        return out, _flat_samples(grad, grid), _flat_grid(grid), terms, *options

    def reference(
        self, grad: Tensor, grid: Tensor, pixels: list[int], summed: list[int], *options: Any
    ) -> Tensor:
        shape = self.shape(grad, grid, pixels, summed, *options)
        blank = grad.new_zeros(()).expand(shape)
        return _aten_gradient(0, grad, blank, grid, *options).sum_to_size(shape)

    def gradients(self, wanted: Sequence[bool], cotangent: Tensor, *args: Any) -> Gradients:
        """This op is the transpose of sampling, so its cotangent is an image."""
        grad, grid, _, _, *options = args
        batch = self.leading(*((t, self.slice_ndim(grid)) for t in (grad, grid)))
        # Where only ``grad`` has slices and they were summed, they all get the same gradient.
        samples = (*batch, *grad.shape[len(batch) :])
        return (
            grid_sample(cotangent, grid, *options).expand(samples) if wanted[0] else None,
            grid_gradient(grad, cotangent, grid, *options) if wanted[1] else None,
        )


grid_sample, grid_gradient, summed_image_gradient = _GridSample(), _GridGradient(), _ImageGradient()
grid_tangent = _GridTangent()


def image_gradient(grad: Tensor, image: Tensor, grid: Tensor, *options: Any) -> Tensor:
    """The gradient in the shape of ``image``: one that slices share gets their sum."""
    ndim = grid_sample.slice_ndim(grid)
    summed = [dim for dim in range(-image.dim(), -ndim) if image.size(dim) == 1]
    return summed_image_gradient(grad, grid, image.shape[2 - ndim :], summed, *options)


def _aten_gradient(which: int, grad: Tensor, image: Tensor, grid: Tensor, *options: Any) -> Tensor:
    ndim = grid_sample.slice_ndim(grid)
    backward = aten.grid_sampler_2d_backward if ndim == 4 else aten.grid_sampler_3d_backward

    def gradient(*tensors: Tensor) -> Tensor:
        return backward(*tensors, _BILINEAR, *options, [which == 0, which == 1])[which]

    return over_slices(gradient, grid.dim() - ndim, grad, image, grid)


def _laid_out(image: Tensor, grid: Tensor) -> Tensor:
    """The image, with its channels last in memory where that pays."""
    axes = grid.size(-1)
    if reads_packed(image, grid):
        colours = image.unbind(-3)
        return torch.stack((*colours, colours[0])[: max(_PACKED_CHANNELS)], -1).movedim(-1, -3)
    if image.stride(-axes - 1) == 1 or not reads_by_channels(image, grid):
        return image
    pixels = layout.by_transposing(image.flatten(-axes).mT)
    return pixels.mT.unflatten(-1, image.shape[-axes:])


def _flat_grid(grid: Tensor) -> Tensor:
    """The kernels see one dim of points."""
    return grid.flatten(-1 - grid.size(-1), -2)


def _flat_samples(samples: Tensor, grid: Tensor) -> Tensor:
    return samples.flatten(-grid.size(-1))
