"""Doubling an image by the pooling kernels equals ATen's, on every build."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import vjp, vmap

import batchrules
from tests.native.helpers import every_dtype, kernels_run, seeded

pytestmark = [
    pytest.mark.usefixtures("every_build"),
    every_dtype,
    pytest.mark.parametrize("mode", ["nearest", "nearest-exact"]),
]


def kernels_for(x, **options):
    def with_gradient(x):
        result, pull_back = vjp(lambda x: F.interpolate(x, **options), x)
        return result, *pull_back(result.sin().contiguous())

    with kernels_run() as names:
        actual = vmap(with_gradient)(x)
    torch.testing.assert_close(actual, batchrules.loop(with_gradient)(x))
    return names


def test_odd_sizes(mode, dtype):
    for rng in seeded(12):
        sides = [rng.choice([1, 2, 7, 16, 17]) for _ in "hw"]
        x = torch.randn(3, rng.randint(1, 2), rng.randint(1, 3), *sides, dtype=dtype)
        options = rng.choice([{"scale_factor": 2}, {"size": [2 * side for side in sides]}])
        assert kernels_for(x, mode=mode, **options) == ["spread_blocks", "average_blocks"]


@pytest.mark.parametrize("scale", [2.2, 3, (2, 1)], ids=str)
def test_other_scales_are_left_to_aten_even_if_the_sizes_double(scale, mode, dtype):
    assert not kernels_for(torch.randn(3, 1, 2, 4, 4, dtype=dtype), mode=mode, scale_factor=scale)


def test_channels_last_stays_so(mode, dtype):
    x = torch.randn(3, 2, 4, 4, 5, dtype=dtype).movedim(-1, 2)
    result = vmap(lambda x: F.interpolate(x, scale_factor=2, mode=mode))(x)
    assert result[0].is_contiguous(memory_format=torch.channels_last)
