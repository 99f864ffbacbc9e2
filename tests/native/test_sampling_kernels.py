"""The sampling kernels equal ATen's, on every build, at odd sizes and strides."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from batchrules.authoring import aten
from batchrules.native import sampling
from batchrules.native.sampling import grid_gradient, grid_sample, grid_tangent, image_gradient
from tests.helpers import coords
from tests.native.helpers import (
    assert_close_to_rounding,
    every_dtype,
    leading_dims,
    relaid,
    seeded,
    slice_by_slice,
)

ZEROS, BORDER, REFLECTION = range(3)
NOT_FINITE = [math.nan, math.inf, -math.inf]

pytestmark = [
    every_dtype,
    pytest.mark.parametrize("axes", [2, 3]),
    pytest.mark.parametrize("padding", [ZEROS, BORDER, REFLECTION]),
    pytest.mark.parametrize("align_corners", [False, True]),
]
on_every_build = pytest.mark.usefixtures("every_build")


def check(image, grid, *options, lay_out=lambda tensor: tensor, grad=None, backward=True):
    axes = grid.size(-1)
    ndim = grid.dim() - axes - 2
    name = f"grid_sampler_{axes}d"

    def expected_gradient(which):
        def gradient(*tensors):
            return getattr(aten, f"{name}_backward")(*tensors, 0, *options, [True, True])[which]

        return slice_by_slice(gradient, ndim, grad, image, grid)

    samples = slice_by_slice(lambda *ts: getattr(aten, name)(*ts, 0, *options), ndim, image, grid)
    assert_close_to_rounding(grid_sample(lay_out(image), lay_out(grid), *options), samples)
    if backward:
        grad = torch.randn_like(samples) if grad is None else grad
        args = (*map(lay_out, (grad, image, grid)), *options)
        assert_close_to_rounding(grid_gradient(*args), expected_gradient(1))
        summed = expected_gradient(0).sum_to_size(image.shape)
        assert_close_to_rounding(image_gradient(*args), summed)


def points_on_each_axis(values, axes, dtype):
    """A grid whose points are inside the image, but for one coordinate that is one of these."""
    grid = torch.full((axes, len(values), axes), 0.3, dtype=dtype)
    grid.diagonal(0, 0, 2).copy_(torch.tensor(values, dtype=dtype)[:, None])
    return grid.view(1, *[1] * (axes - 1), -1, axes)


@on_every_build
def test_packed_channels(axes, padding, align_corners, dtype):
    """Every image that can be is packed, and a stray read of a pixel would show its NaN."""
    with mock.patch.multiple(sampling, _POINTS_PER_PACKED_PIXEL=0, _MANY_POINTS=0):
        for rng in seeded(4):
            image_dims, grid_dims = leading_dims(rng, 2)
            pixels = [rng.choice([1, 2, 9]) for _ in range(axes - 1)] + [rng.choice([2, 3, 9])]
            points = [1] * (axes - 1) + [rng.choice([1, 17, 47, 300])]
            image = torch.randn(*image_dims, 2, rng.choice([3, 4]), *pixels, dtype=dtype)
            image.view(-1)[rng.randrange(image.numel())] = math.nan
            grid = coords(*grid_dims, 2, *points, axes, dtype=dtype)
            assert sampling.reads_packed(image, grid) == (axes == 2)
            check(image, grid, padding, align_corners, lay_out=lambda t, rng=rng: relaid(t, rng))


@on_every_build
def test_odd_sizes_and_strides(axes, padding, align_corners, dtype):
    for rng in seeded(8):
        image_dims, grid_dims = leading_dims(rng, 2)
        count, channels = rng.randint(1, 2), rng.choice([1, 2, 5])
        pixels = [rng.choice([1, 2, 3, 7]) for _ in range(axes)]
        points = [*(rng.randint(1, 3) for _ in range(axes - 1)), rng.choice([1, 7, 16, 47, 257])]
        image = torch.randn(*image_dims, count, channels, *pixels, dtype=dtype)
        grid = coords(*grid_dims, count, *points, axes, dtype=dtype) * rng.choice([1, 1, 4])
        check(image, grid, padding, align_corners, lay_out=lambda t, rng=rng: relaid(t, rng))


@on_every_build
def test_cotangents_that_share_the_image_and_the_grid(axes, padding, align_corners, dtype):
    for rng in seeded(4):
        channels, points = rng.choice([1, 3, 8, 9]), [*[2] * (axes - 1), rng.choice([1, 7, 147])]
        image = torch.randn(rng.randint(1, 2), 1, 1, channels, *[5] * axes, dtype=dtype)
        grid = coords(2, 1, 1, *points, axes, dtype=dtype)
        grad = torch.randn(2, 3, 1, channels, *points, dtype=dtype)
        check(image, grid, padding, align_corners, grad=grad, lay_out=lambda t, r=rng: relaid(t, r))


def channels_last(image, axes):
    return image.movedim(-axes - 1, -1).contiguous().movedim(-1, -axes - 1)


@on_every_build
def test_many_channels_at_odd_sizes_and_strides(axes, padding, align_corners, dtype):
    """Some have their channels last already, and the others are laid out so if that pays."""
    for rng in seeded(6):
        image_dims, grid_dims = leading_dims(rng, 2)
        pixels = [rng.choice([1, 2, 3, 5]) for _ in range(axes)]
        points = [*[2] * (axes - 1), rng.choice([1, 7, 47, 131])]
        image = torch.randn(*image_dims, 2, rng.choice([9, 16, 21, 35]), *pixels, dtype=dtype)
        image = rng.choice([channels_last(image, axes), relaid(image, rng)])
        grid = relaid(coords(*grid_dims, 2, *points, axes, dtype=dtype), rng)
        check(image, grid, padding, align_corners)


@on_every_build
def test_tangent_on_odd_sizes_and_strides(axes, padding, align_corners, dtype):
    for rng in seeded(4):
        image_dims, *grid_dims = leading_dims(rng, 3)
        pixels = [rng.choice([1, 2, 7]) for _ in range(axes)]
        points = [*[2] * (axes - 1), rng.choice([1, 7, 67])]
        image = torch.randn(*image_dims, 2, rng.choice([1, 3]), *pixels, dtype=dtype)
        grid, step = (2 * coords(*dims, 2, *points, axes, dtype=dtype) for dims in grid_dims)
        found = grid_tangent(*(relaid(t, rng) for t in (image, grid, step)), padding, align_corners)
        expected = grid_tangent.reference(image, grid, step, padding, align_corners)
        assert_close_to_rounding(found, expected)


@on_every_build
def test_a_gradient_that_is_one_broadcast_number(axes, padding, align_corners, dtype):
    image, grid = torch.randn(2, 3, *[4] * axes, dtype=dtype), coords(2, *[5] * axes, axes)
    grad = torch.tensor(2, dtype=dtype).expand(2, 3, *[5] * axes)
    check(image, grid.to(dtype), padding, align_corners, grad=grad)


def test_points_on_pixel_centres_take_the_side_that_aten_takes(axes, padding, align_corners, dtype):
    """The gradient jumps there. Only the build that matches ATen's own rounds as it does."""
    for side in (3, 6, 7, 11):
        image = torch.randn(1, 2, *[side] * axes, dtype=dtype)
        identity = torch.eye(axes, axes + 1, dtype=dtype)[None]
        grid = F.affine_grid(identity, list(image.shape), align_corners=align_corners)
        for shift in (0, 2, -4):
            check(image, grid + shift, padding, align_corners)


def test_huge_coordinates_round_as_in_aten(axes, padding, align_corners, dtype):
    values = [sign * 1.37**power for power in range(20, 200, 3) for sign in (1, -1)]
    image = torch.randn(1, 2, *[5] * axes, dtype=dtype)
    check(image, points_on_each_axis(values, axes, dtype), padding, align_corners)


@on_every_build
@pytest.mark.parametrize("channels", [2, 17])
def test_coordinates_that_are_not_finite(axes, padding, align_corners, dtype, channels):
    image = channels_last(torch.randn(1, channels, *[5] * axes, dtype=dtype), axes)
    grid = points_on_each_axis([*NOT_FINITE, 0.4], axes, dtype)
    # ATen's 2-d backward reads out of bounds at a NaN that it has not masked.
    aten_crashes = axes == 2 and padding != ZEROS
    check(image, grid, padding, align_corners, backward=not aten_crashes)

    grad = torch.ones(1, channels, *grid.shape[1:-1], dtype=dtype)
    assert image_gradient(grad, image, grid, padding, align_corners).isfinite().all()
    is_finite = grid.isfinite().all(-1)
    assert grid_gradient(grad, image, grid, padding, align_corners)[is_finite].isfinite().all()


@on_every_build
@pytest.mark.parametrize("channels", [1, 17])
def test_nan_spreads_only_where_it_does_in_aten(axes, padding, align_corners, dtype, channels):
    """At an edge the kernel reads a pixel that the point does not touch."""
    grid = coords(1, *[6] * axes, axes, dtype=dtype) * 1.5
    image = channels_last(torch.randn(1, channels, *[4] * axes, dtype=dtype), axes)
    grad = torch.randn(1, channels, *[6] * axes, dtype=dtype)
    check(image, grid, padding, align_corners, grad=grad.where(grad < 1.5, math.nan))
    image[(0, 0, *[1] * axes)] = image[(0, 0, *[2] * axes)] = math.nan
    check(image, grid, padding, align_corners)
