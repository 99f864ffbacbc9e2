"""The gradients of ``layer_norm`` in one pass equal ATen's, on every build."""

import math

import pytest
import torch
from torch.func import vmap

import batchrules
from batchrules.authoring import aten
from batchrules.native.norms import layer_norm_backward
from tests.native.helpers import (
    assert_close_to_rounding,
    every_dtype,
    kernels_run,
    on_more_threads,
    relaid,
    seeded,
)

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]


def test_odd_sizes_strides_and_sharing(dtype):
    for rng in seeded(30):
        rows, shape = rng.choice([(), (1,), (2, 5)]), rng.choice([[8], [17], [3, 11], [64]])
        wanted = [rng.random() < 0.7, True, rng.random() < 0.7]

        def gradients(grad, x, weight, shape=shape, wanted=wanted):
            _, *saved = aten.native_layer_norm(x, shape, None, None, 1e-5)
            found = aten.native_layer_norm_backward(grad, x, shape, *saved, weight, weight, wanted)
            return [gradient for gradient in found if gradient is not None]

        in_dims = rng.choice([(0, 0, None), (0, 0, 0), (0, None, None), (None, 0, 0)])
        sizes = zip(in_dims, ([*rows, *shape], [*rows, *shape], shape), strict=True)
        args = [torch.randn([3] * (dim == 0) + size, dtype=dtype) for dim, size in sizes]
        with kernels_run() as names:
            actual = vmap(gradients, in_dims)(*(relaid(arg, rng) for arg in args))
        assert "layer_norm_backward" in names
        for pair in zip(actual, batchrules.loop(gradients, in_dims)(*args), strict=True):
            assert_close_to_rounding(*pair)


def operands(*shape, dtype):
    sizes = shape, shape, shape[:2], shape[:2], (1, shape[2])
    return [torch.randn(size, dtype=dtype) for size in sizes]


def test_nan_stays_in_its_slice_and_its_row(dtype):
    grad, x, *rest = operands(3, 4, 19, dtype=dtype)
    x[1, 2, 18] = math.nan
    of_x, of_weight, of_bias = layer_norm_backward(grad, x, *rest, True)
    assert of_x.isnan().any(-1).nonzero().tolist() == [[1, 2]]
    assert of_weight.isnan().nonzero().tolist() == [[1, 18]]
    assert of_bias.isfinite().all()


@pytest.mark.parametrize("place", [0, 2, 3, 4])
def test_operands_that_do_not_fit_are_refused(place, dtype):
    given = operands(3, 4, 19, dtype=dtype)
    given[place] = given[place][..., 1:]
    with pytest.raises(RuntimeError, match="expects"):
        layer_norm_backward(*given, True)


def test_bits_do_not_depend_on_the_threads(dtype):
    given = operands(23, 50, 99, dtype=dtype)
    on_more_threads(lambda: layer_norm_backward(*given, True))
