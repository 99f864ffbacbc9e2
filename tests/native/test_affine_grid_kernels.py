"""The gradient of ``affine_grid`` equals ATen's, on every build, at odd sizes and strides."""

import pytest
import torch

from batchrules.authoring import aten
from batchrules.native.affine_grid import theta_gradient
from tests.native.helpers import assert_close_to_rounding, every_dtype, relaid, seeded


@every_dtype
@pytest.mark.usefixtures("every_build")
@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("align_corners", [False, True])
def test_odd_sizes_and_strides(axes, align_corners, dtype):
    for rng in seeded(20):
        count, width = rng.randint(1, 3), rng.choice([1, 2, 5, 8, 11, 16, 17, 47])
        pixels = [*(rng.choice([1, 2, 5]) for _ in range(axes - 1)), width]
        grad = torch.randn(count, *pixels, axes, dtype=dtype)
        expected = aten.affine_grid_generator_backward(grad, [count, 1, *pixels], align_corners)
        assert_close_to_rounding(theta_gradient(relaid(grad, rng), align_corners), expected)
