"""Common layers reach their kernels, and equal plain autograd there."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import batchrules
from batchrules import native
from tests.helpers import check_refusal, coords, plain_grad, rand
from tests.native.helpers import kernels_run

pytestmark = pytest.mark.skipif(not native.lanes(), reason="no choice was measured for this CPU")

attend = F.scaled_dot_product_attention
CONVOLUTION = {"convolution", "convolution_weight_backward"}
ATTENTION = {"attention", "attention_backward"}
HEADS = [(2, 2, 9, 4)] * 3

# A function, the shapes of its arguments, and its kernels.
CASES = {
    "conv2d": (
        functools.partial(F.conv2d, padding=(0, 2), dilation=(1, 2)),
        [(2, 3, 5, 16), (2, 3, 2, 3), (2,)],
        CONVOLUTION,
    ),
    "strided conv1d": (
        functools.partial(F.conv1d, stride=2),
        [(1, 2, 33), (3, 2, 3)],
        CONVOLUTION,
    ),
    "conv2d of one image": (
        functools.partial(F.conv2d, padding="same"),
        [(2, 4, 16), (3, 2, 3, 3)],
        CONVOLUTION,
    ),
    "avg_pool2d": (
        lambda x, scale: F.avg_pool2d(x * scale, (3, 2), ceil_mode=True),
        [(2, 3, 6, 8), ()],
        {"average_blocks", "spread_blocks"},
    ),
    "patches": (
        lambda x, scale: (x * scale).unfold(1, 2, 2).unfold(2, 3, 3).flatten(3).cumsum(-1),
        [(2, 4, 6), ()],
        {"gathered", "add_windows"},
    ),
    "causal attention": (functools.partial(attend, is_causal=True, scale=0.4), HEADS, ATTENTION),
    "padded attention": (
        lambda q, k, v: attend(q, k, v, (q[:, :1, :, 0] < 1).unsqueeze(2)),
        HEADS,
        ATTENTION,
    ),
    "attention with a square mask": (
        lambda q, k, v: attend(q, k, v, torch.eye(9, dtype=q.dtype)),
        HEADS,
        ATTENTION,
    ),
}


def loss_of(function):
    return lambda *args: function(*args).sin().sum()


def setting(case, others):
    function, shapes, _ = CASES[case]
    in_dims = (0, *[others] * (len(shapes) - 1))
    pairs = zip(shapes, in_dims, strict=True)
    return function, [rand(*[3] * (dim == 0), *shape) for shape, dim in pairs], in_dims


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("others", [0, None])
def test_per_sample_gradients(case, others):
    function, args, in_dims = setting(case, others)
    argnums = tuple(range(len(args)))
    with kernels_run() as names:
        actual = vmap(grad(loss_of(function), argnums), in_dims)(*args)
    assert set(names) == CASES[case][2]
    expected = batchrules.loop(plain_grad(loss_of(function), argnums), in_dims)(*args)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("case", CASES)
def test_autograd_outside_the_vmap_sees_the_op(case):
    function, args, in_dims = setting(case, None)
    mapped, looped = (loss_of(way(function, in_dims)) for way in (vmap, batchrules.loop))
    torch.testing.assert_close(plain_grad(mapped, (0, 1))(*args), plain_grad(looped, (0, 1))(*args))


@pytest.mark.parametrize("case", CASES)
def test_results_are_laid_out_as_in_eager(case):
    function, args, in_dims = setting(case, None)
    for relay in (lambda x: x, lambda x: x.transpose(-3, -2).contiguous().transpose(-3, -2)):
        first = relay(args[0])
        expected = function(first[0], *args[1:])
        actual = vmap(function, in_dims)(first, *args[1:])[0]
        torch.testing.assert_close(actual, expected)
        assert actual.is_contiguous() == expected.is_contiguous()


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: F.conv2d(x, rand(2, 2, 3, 3)),
        lambda x: F.conv2d(x, rand(2, 3, 5, 3)),
        lambda x: F.conv2d(x, rand(2, 3, 3, 3), rand(3)),
        lambda x: F.conv2d(x, rand(2, 3, 3, 3).float()),
        lambda x: F.conv2d(x, rand(2, 3, 3, 3), padding=-1),
        lambda x: F.conv2d(x, rand(2, 3, 3, 3), stride=0),
        lambda x: F.avg_pool2d(x, 2, divisor_override=0),
        lambda x: F.avg_pool2d(x, (8, 2)),
        lambda x: F.avg_pool2d(x, (2, 2, 2)),
    ],
)
def test_what_eager_refuses_is_refused(bad):
    check_refusal(bad, rand(2, 1, 3, 4, 18))


def test_a_colour_image_that_many_points_read():
    def loss(grid, image):
        return F.grid_sample(image, grid, align_corners=False).sin().sum()

    args = coords(4, 1, 128, 128, 2), rand(1, 3, 9, 11)
    with kernels_run() as names:
        actual = vmap(grad(loss, (0,)), (0, None))(*args)
    assert names == ["grid_sample", "grid_sample_grid_backward"]
    torch.testing.assert_close(actual, batchrules.loop(plain_grad(loss), (0, None))(*args))
