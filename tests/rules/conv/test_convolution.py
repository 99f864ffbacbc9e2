import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import grad, vmap

import batchrules
from batchrules.rules.conv.convolution import Window, by_patches, by_shifts
from batchrules.testing import check_derivatives
from tests.helpers import rand


@settings(max_examples=60)
@given(st.integers(1, 3), st.integers(1, 2), st.sampled_from([by_patches, by_shifts]), st.data())
def test_each_method_gives_autograds_weight_gradient(axes, images, method, data):
    def per_axis(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(axes)]

    window = Window(
        per_axis(1, 3),
        per_axis(1, 1 if method is by_shifts else 3),
        *(per_axis(0, 2), per_axis(1, 2)),
    )
    convolve = getattr(F, f"conv{axes}d")
    weight = rand(3, 2, *window.size).requires_grad_()
    x = rand(2, images, 2, *per_axis(5, 7))
    outputs = [convolve(image, weight, None, *window[1:]) for image in x]
    cotangent = rand(2, *outputs[0].shape)
    expected = [
        torch.autograd.grad(y, weight, c)[0] for y, c in zip(outputs, cotangent, strict=True)
    ]
    torch.testing.assert_close(method(cotangent, x, window), torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("weight_dim", [None, 0])
@pytest.mark.parametrize(
    ("channels", "size", "options"),
    [(9, 3, {"padding": 1}), (8, 3, {}), (3, 1, {}), (3, 3, {"stride": 2}), (3, 2, {"stride": 2})],
    ids=str,
)
def test_per_sample_gradients(channels, size, options, weight_dim, dtype):
    def loss(x, weight, bias):
        return F.conv2d(x, weight, bias, **options).square().sum()

    # Small integers keep float32 exact, in whatever order they are summed.
    shapes = (2, 1, channels, 16, 16), (2, 8, channels, size, size), (8,)
    x, weight, bias = (torch.randint(-2, 3, shape).to(dtype) for shape in shapes)
    weight = weight[0] if weight_dim is None else weight
    batchrules.check(grad(loss, (0, 1, 2)), x, weight, bias, in_dims=(0, weight_dim, None))


def test_per_sample_gradients_can_be_differentiated():
    slopes = vmap(grad(lambda weight, x: F.conv1d(x, weight).sin().sum()), (None, 0))
    check_derivatives(slopes, rand(2, 1, 2), rand(2, 1, 1, 4))
