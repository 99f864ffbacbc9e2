"""The distance kernels equal ATen's, on every build, at odd sizes and strides."""

import math

import pytest
import torch

from batchrules.authoring import aten
from batchrules.native.distance import (
    DIRECT,
    MOST_FEATURES,
    cdist,
    cdist_backward,
    euclidean,
    euclidean_backward,
    pdist,
    pdist_backward,
)
from tests.native.helpers import (
    assert_close_to_rounding,
    every_dtype,
    leading_dims,
    relaid,
    seeded,
    slice_by_slice,
)

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]

every_norm = pytest.mark.parametrize("p", [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 8.0, 9.0, math.inf])
# On both sides of each vector width.
SIZES = [1, 2, 3, 5, 8, 9, 15, 16, 17, 33, 70]


def check_cdist(x1, x2, p, lay_out=lambda tensor: tensor, grad_dims=None):
    def forward(x1, x2):
        return aten._cdist_forward(x1, x2, p, DIRECT)

    def backward(grad, x1, x2, dist):
        return aten._cdist_backward(grad, x1, x2, p, dist)

    ndim = x1.dim() - 2
    dist = slice_by_slice(forward, ndim, x1, x2)
    assert_close_to_rounding(cdist(lay_out(x1), lay_out(x2), p), dist)
    grad = dist.new_empty(*(grad_dims or dist.shape[:-2]), *dist.shape[-2:]).normal_()
    args = grad, x1, x2, dist
    expected = slice_by_slice(backward, ndim, *args)
    assert_close_to_rounding(cdist_backward(*map(lay_out, args), p), expected)


def check_pdist(x, p, lay_out=lambda tensor: tensor, grad_dims=None):
    def backward(grad, x, dist):
        return aten._pdist_backward(grad, x, p, dist)

    ndim = x.dim() - 2
    dist = slice_by_slice(lambda x: torch.pdist(x, p), ndim, x)
    assert_close_to_rounding(pdist(lay_out(x), p), dist)
    args = dist.new_empty(*(grad_dims or dist.shape[:-1]), dist.size(-1)).normal_(), x, dist
    expected = slice_by_slice(backward, ndim, *args)
    assert_close_to_rounding(pdist_backward(*map(lay_out, args), p), expected)


@every_norm
def test_cdist_at_odd_sizes_and_strides(p, dtype):
    for rng in seeded(12):
        dims1, dims2, grad_dims = leading_dims(rng, 3)
        rows1, rows2, features = rng.choice(SIZES[:6]), rng.choice(SIZES), rng.choice(SIZES)
        x1 = torch.randn(*dims1, rows1, features, dtype=dtype)
        x2 = torch.randn(*dims2, rows2, features, dtype=dtype)
        check_cdist(x1, x2, p, lambda tensor, rng=rng: relaid(tensor, rng), grad_dims)


@every_norm
def test_pdist_at_odd_sizes_and_strides(p, dtype):
    for rng in seeded(8):
        dims, grad_dims = leading_dims(rng, 2)
        x = torch.randn(*dims, rng.choice(SIZES[1:-1]), rng.choice(SIZES), dtype=dtype)
        check_pdist(x, p, lambda tensor, rng=rng: relaid(tensor, rng), grad_dims)


def test_euclidean_at_odd_sizes_and_strides(dtype):
    for rng in seeded(24):
        dims1, dims2, grad_dims = leading_dims(rng, 3)
        rows1, rows2 = (rng.choice([*SIZES, 130]) for _ in range(2))
        features = rng.choice([*SIZES, MOST_FEATURES])
        # The sets lie apart, since a product loses the digits of a short distance.
        x1 = torch.rand(*dims1, rows1, features, dtype=dtype) + 0.5
        x2 = -torch.rand(*dims2, rows2, features, dtype=dtype)
        dist = aten._cdist_forward(x1, x2, 2, DIRECT)
        assert_close_to_rounding(euclidean(relaid(x1, rng), relaid(x2, rng)), dist)
        args = dist.new_empty(*grad_dims, rows1, rows2).normal_(), x1, x2, dist
        expected = slice_by_slice(
            lambda *ts: aten._cdist_backward(*ts[:3], 2, ts[3]), len(dims1), *args
        )
        assert_close_to_rounding(euclidean_backward(*(relaid(x, rng) for x in args)), expected)


def test_euclidean_at_zero_infinity_and_nan(dtype):
    for special in (0.0, math.inf, math.nan):
        x1, x2 = (torch.randint(-3, 4, (rows, 5), dtype=dtype) for rows in (7, 19))
        x1[0, 0], x2[0] = special, x1[2]
        x1.requires_grad_()
        expected, grad = aten._euclidean_dist(x1, x2), torch.randn(7, 19, dtype=dtype)
        actual = euclidean(x1, x2)
        assert_close_to_rounding(actual, expected)
        assert_close_to_rounding(*(torch.autograd.grad(y, x1, grad)[0] for y in (actual, expected)))


@pytest.mark.parametrize(("count", "features"), [(1030, 1), (150, 67), (19, 2051)])
def test_more_points_than_fit_in_one_panel(count, features, dtype):
    x = torch.randn(count, features, dtype=dtype)
    check_cdist(torch.randn(2, 9, features, dtype=dtype), x[None], 2.0)
    check_cdist(x, x[:1] + 1, 2.0)
    check_pdist(x, 2.0)


@every_norm
@pytest.mark.parametrize("features", [2, 41])
def test_zero_differences_infinity_and_nan(p, features, dtype):
    for special in (0.0, math.inf, -math.inf, math.nan):
        x1, x2 = torch.randn(7, features, dtype=dtype), torch.randn(19, features, dtype=dtype)
        x1[0, 0], x2[1, 0], x2[0] = special, 0, x1[2]
        check_cdist(x1, x2, p)
        check_pdist(torch.cat([x1, x2]), p)


@pytest.mark.parametrize("p", [0.3, 1.5, 2.5, 3.0, 7.7])
def test_powers_hold_over_the_whole_range(p, dtype):
    """With one feature the distance is (x^p)^(1/p): it overflows and underflows as ATen's does."""
    info = torch.finfo(dtype)
    exponents = torch.linspace(math.log2(info.tiny) - 10, math.log2(info.max) - 1, 2001)
    x = torch.exp2(exponents.double()).to(dtype)[:, None]
    origin = x.new_zeros(1, 1)
    # A subnormal power has few bits, and the last of them may differ.
    is_subnormal = (x**p < info.tiny) & (x ** (p / 2) > (info.tiny * info.eps) ** 0.5 / 4)
    x = x[~is_subnormal & (x >= info.tiny)][:, None]
    expected = aten._cdist_forward(x, origin, p, DIRECT)
    torch.testing.assert_close(cdist(x, origin, p), expected, rtol=8 * info.eps, atol=0)


def test_an_overflowed_distance_gives_nan_gradients_as_in_aten(dtype):
    x1 = torch.tensor([[torch.finfo(dtype).max / 4, 1.0], [1.0, 2.0]], dtype=dtype)
    for p in (2.5, 3.0):
        check_cdist(x1, torch.randn(3, 2, dtype=dtype), p)
