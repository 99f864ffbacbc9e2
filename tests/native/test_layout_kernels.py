"""The copies equal ATen's, on every build."""

import pytest
import torch

from batchrules.native import layout
from tests.native.helpers import every_dtype, on_more_threads, relaid, seeded

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]


def scattered(rng, dtype, least_ndim):
    shape = [rng.choice([1, 2, 3, 4, 17]) for _ in range(rng.randint(least_ndim, 4))]
    if shape and rng.random() < 0.3:
        shape[rng.randrange(len(shape))] = rng.choice([0, 256, layout.LARGEST_BLOCK + 1])
    x = torch.randn(shape, dtype=dtype)
    x = relaid(x, rng) if x.numel() else x
    return x.expand(3, *shape).movedim(0, rng.randint(0, x.dim())) if rng.random() < 0.3 else x


@pytest.mark.parametrize(("copy", "ndim"), [(layout.by_blocks, 0), (layout.by_transposing, 2)])
def test_odd_sizes_and_strides(copy, ndim, dtype):
    for rng in seeded(60):
        x = scattered(rng, dtype, ndim)
        actual = copy(x)
        assert torch.equal(actual, x)
        assert actual.is_contiguous()


def test_merging_keeps_the_order(dtype):
    for rng in seeded(60):
        x = scattered(rng, dtype, 0)
        assert torch.equal(layout.merged(x).flatten(), x.flatten())
    patches = torch.zeros(5, 1, 3, 8, 8, dtype=dtype).unfold(3, 4, 4).unfold(4, 4, 4)
    assert layout.merged(patches).shape == (30, 2, 4, 4)


def test_bits_do_not_depend_on_the_threads(dtype):
    x = torch.randn(7, 101, 3, 50, 4, dtype=dtype).transpose(2, 3)
    on_more_threads(lambda: layout.by_blocks(x))
