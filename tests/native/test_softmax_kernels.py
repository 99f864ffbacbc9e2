"""Softmax over a few classes equals ATen's, on every build that takes it."""

import math

import pytest
import torch
from torch.func import vjp, vmap

import batchrules
from batchrules import native
from batchrules.native import softmax
from tests.native.helpers import (
    assert_close_to_rounding,
    every_dtype,
    kernels_run,
    on_more_threads,
    relaid,
    seeded,
)

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]

both_forms = pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax])


def with_gradient(op, dim=-1):
    def run(x, cotangent):
        result, pull_back = vjp(lambda x: op(x, dim), x)
        return result, *pull_back(cotangent)

    return run


@both_forms
def test_odd_sizes_strides_and_sharing(op, dtype):
    for rng in seeded(40):
        shape = [*rng.choice([(), (1,), (6,), (2, 17)]), rng.randint(2, 17)]
        in_dims = rng.choice([(0, 0), (0, 0), (None, 0), (0, None)])
        args = [5 * torch.randn([3] * (dim == 0) + shape, dtype=dtype) for dim in in_dims]
        with kernels_run() as names:
            actual = vmap(with_gradient(op), in_dims)(*(relaid(arg, rng) for arg in args))
        assert ("softmax_backward" in names) == (shape[-1] * dtype.itemsize < 4 * native.lanes())
        for pair in zip(actual, batchrules.loop(with_gradient(op), in_dims)(*args), strict=True):
            assert_close_to_rounding(*pair)


@both_forms
def test_masked_huge_and_undefined_scores_stay_in_their_rows(op, dtype):
    limits = torch.finfo(dtype)
    faint = math.log(limits.tiny) - 5  # Its probability is subnormal.
    scores = 0, 1, faint, 3 * faint, limits.max, limits.min, math.inf, -math.inf, math.nan
    x = torch.cartesian_prod(*[torch.tensor(scores, dtype=dtype)] * 3)
    args = x, torch.ones_like(x) * torch.tensor([1, 2, 4])
    actual, expected = vmap(with_gradient(op))(*args), batchrules.loop(with_gradient(op))(*args)
    least = 2 * limits.tiny * limits.eps
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-5, atol=least, equal_nan=True)
    torch.testing.assert_close(actual[1], expected[1], equal_nan=True)


@both_forms
def test_another_dim_is_left_to_aten(op, dtype):
    args = torch.randn(2, 5, 3, 3, dtype=dtype)
    with kernels_run() as names:
        actual = vmap(with_gradient(op, 0))(*args)
    assert not names
    torch.testing.assert_close(actual, batchrules.loop(with_gradient(op, 0))(*args))


def test_operands_that_do_not_fit_are_refused(dtype):
    x = torch.zeros(4, 16, dtype=dtype)
    for bad in (x, x[0, 0], x[:, :0]):
        with pytest.raises(RuntimeError, match="expects rows"):
            softmax.forward(bad, True)
    with pytest.raises(RuntimeError, match="one size and dtype"):
        softmax.backward(x[:, :3], x[:, :2], True)


@both_forms
def test_bits_do_not_depend_on_the_threads(op, dtype):
    args = torch.randn(2, 20_003, 3, dtype=dtype)
    on_more_threads(lambda: vmap(with_gradient(op))(*args))
