"""The convolution and pooling kernels equal ATen's, on every build, at odd sizes and strides."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from batchrules.native import convolution, pooling
from tests.native.helpers import (
    assert_close_to_rounding,
    every_dtype,
    on_more_threads,
    relaid,
    seeded,
    slice_by_slice,
)

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]


def check(image, weight, bias, options, lay_out=lambda tensor: tensor):
    """ATen's side runs in double precision."""
    axes, dtype = image.dim() - 3, image.dtype

    def expected(name, function, *tensors):
        convolve = getattr(F if name == "" else torch.nn.grad, f"conv{axes}d{name}")
        doubles = (tensor.double() for tensor in tensors)
        return slice_by_slice(lambda *ts: function(convolve, *ts), 1, *doubles).to(dtype)

    out = expected("", lambda f, *ts: f(*ts, *options), image, weight, bias)
    actual = convolution.forward(*map(lay_out, (image, weight, bias)), options)
    assert_close_to_rounding(actual, out)
    grad = torch.randn_like(out)
    actual = convolution.weight_gradient(lay_out(grad), lay_out(image), weight.shape[3:], options)
    of_weight = expected(
        "_weight", lambda f, x, g: f(x, weight.shape[1:], g, *options), image, grad
    )
    assert_close_to_rounding(actual, of_weight)
    if set(options[0]) == {1}:
        actual = convolution.image_gradient(lay_out(grad), lay_out(weight), options)
        of_image = expected(
            "_input", lambda f, *ts: f(image.shape[1:], *ts, *options), weight, grad
        )
        assert_close_to_rounding(actual, of_image)


def test_odd_sizes_and_strides(dtype):
    for rng in seeded(60):
        axes = range(rng.randint(1, 2))
        size, stride, padding, dilation = (
            [rng.choice(values) for _ in axes]
            for values in ([1, 2, 3, 5], [1, 1, 1, 2, 3], [0, 1, 2, 6], [1, 1, 2])
        )
        spans = (
            (k - 1) * gap + 1 - 2 * p for k, gap, p in zip(size, dilation, padding, strict=True)
        )
        sides = [max(span, rng.choice([1, 2, 7, 16, 33, 50])) for span in spans]
        inputs, outputs = rng.choice([1, 2, 3, 5]), rng.randint(1, 9)
        shapes = (rng.randint(1, 2), inputs, *sides), (outputs, inputs, *size), (outputs,)
        operands = (torch.randn(rng.choice([1, 3]), *shape, dtype=dtype) for shape in shapes)
        check(*operands, (stride, padding, dilation), lambda t, rng=rng: relaid(t, rng))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_nan_reaches_only_what_its_pixel_does(stride, dtype):
    weight, bias = torch.randn(1, 2, 2, 2, 3, dtype=dtype), torch.zeros(1, 2, dtype=dtype)
    for row, column in itertools.product([0, 4], [0, 1, 18, 19]):
        image = torch.randn(2, 1, 2, 5, 20, dtype=dtype)
        image[0, 0, 0, row, column] = math.nan
        check(image, weight, bias, ([stride] * 2, [0, 0], [1, 1]))


def test_operands_that_do_not_fit_are_refused(dtype):
    image, weight = torch.zeros(2, 1, 3, 4, 4, dtype=dtype), torch.zeros(1, 2, 3, 3, 3, dtype=dtype)
    options = [1, 1], [0, 0], [1, 1]
    for bad in [
        (image[:, :, :2], weight, None, options),
        (image[..., :2], weight, None, options),
        (image, weight.half(), None, options),
        (image, weight, weight.new_zeros(1, 3), options),
        (image, weight.expand(3, -1, -1, -1, -1), None, options),
        (image, weight, None, ([0, 1], *options[1:])),
    ]:
        with pytest.raises(RuntimeError, match=r"operands of a convolution|broadcast"):
            convolution.forward(*bad)
    with pytest.raises(RuntimeError, match="operands of a convolution"):
        convolution.weight_gradient(image, image, [3, 3], options)
    with pytest.raises(RuntimeError, match="do not tile"):
        pooling.averaged(image, [3, 2], 6)


def test_pooling_has_atens_bits(dtype):
    for rng in seeded(30):
        block, divisor = [rng.randint(1, 3), rng.choice([1, 2, 2, 3, 17])], rng.choice([1, 4, 7])
        sides = [size * rng.choice([1, 3, 8, 9, 16, 21]) for size in block]
        image = torch.randn(2, 3, *sides, dtype=dtype, requires_grad=True)
        out = F.avg_pool2d(image, block, divisor_override=divisor)
        grad = torch.randn_like(out)
        assert torch.equal(pooling.averaged(relaid(image.detach(), rng), block, divisor), out)
        (expected,) = torch.autograd.grad(out, image, grad)
        assert torch.equal(pooling.spread(relaid(grad, rng), block, divisor), expected)


def test_bits_do_not_depend_on_the_threads(dtype):
    image, weight = (
        torch.randn(7, 2, 3, 40, 50, dtype=dtype),
        torch.randn(1, 3, 3, 3, 3, dtype=dtype),
    )
    options = [1, 1], [1, 1], [1, 1]
    on_more_threads(
        lambda: [
            convolution.forward(image, weight, None, options),
            convolution.weight_gradient(image, image, [3, 3], options),
            pooling.averaged(image, [2, 2], 4),
            pooling.spread(image, [2, 2], 4),
        ]
    )
