"""The elementwise kernels equal ATen's, on every build."""

import math

import pytest
import torch

from batchrules.authoring import aten
from batchrules.native.elementwise import computed, prelu_backward
from tests.native.helpers import every_dtype, kernels_run, on_more_threads, relaid, seeded

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]


def check(x):
    """Relative to each result, except that the derivative crosses zero near -1.19."""
    grad, eps = torch.rand_like(x) + 1, torch.finfo(x.dtype).eps
    expected = aten.mish(x.double()).to(x.dtype)
    torch.testing.assert_close(computed("mish", x), expected, rtol=8 * eps, atol=0, equal_nan=True)
    expected = aten.mish_backward(grad.double(), x.double()).to(x.dtype)
    actual, cancels = computed("mish_backward", grad, x), (x > -3) & (x < 0)
    torch.testing.assert_close(actual[cancels], expected[cancels], rtol=0, atol=4 * eps)
    others = actual[~cancels], expected[~cancels]
    torch.testing.assert_close(*others, rtol=32 * eps, atol=0, equal_nan=True)


def test_odd_sizes_and_strides(dtype):
    for rng in seeded(20):
        shape = [rng.choice([1, 2, 7, 16, 17]) for _ in range(rng.randint(1, 3))]
        check(relaid(3 * torch.randn(shape, dtype=dtype), rng))


def test_every_magnitude(dtype):
    sizes = torch.logspace(-30, 1.9, 999, dtype=dtype)
    special = torch.tensor([0, 1e4, torch.finfo(dtype).max, math.inf, math.nan], dtype=dtype)
    check(torch.cat([sizes, special, -sizes, -special]))


@pytest.mark.parametrize("name", ["exp", "tanh"])
def test_exp_and_tanh_are_exact_to_two_roundings_at_every_magnitude(name, dtype):
    limits = torch.finfo(dtype)
    reach = -math.log(limits.tiny * limits.eps) + 2
    sizes = torch.logspace(-30, 3, 999, dtype=dtype), torch.linspace(0, reach, 9999, dtype=dtype)
    x = torch.cat([*sizes, torch.tensor([limits.max, math.inf, math.nan], dtype=dtype)])
    x = torch.cat([x, -x])
    actual, expected = computed(name, x), getattr(torch, name)(x.double()).to(dtype)
    least = limits.tiny * limits.eps
    torch.testing.assert_close(actual, expected, rtol=2 * limits.eps, atol=least, equal_nan=True)
    assert torch.equal(actual.signbit()[~x.isnan()], expected.signbit()[~x.isnan()])


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dims", [[0], [-1], [1, 0]], ids=str)
def test_logsumexp_equals_the_loop_at_infinities(dims, keepdim, dtype):
    xs = 50 * torch.randn(6, 3, 19, dtype=dtype)
    xs[0], xs[1, 0], xs[2, 1, 2], xs[3, 1, 2] = -math.inf, -math.inf, math.inf, math.nan
    given = xs.clone()
    with kernels_run() as names:
        actual = torch.func.vmap(lambda x: x.logsumexp(dims, keepdim))(given)
    assert names == ["exp"]
    expected = torch.stack([x.logsumexp(dims, keepdim) for x in xs])
    torch.testing.assert_close((actual, given), (expected, xs), equal_nan=True)


def test_prelu_backward_has_atens_bits_for_any_layout_of_slopes(dtype):
    values = torch.tensor([0, -0.0, 1.5, -2.25, 0.3, math.inf, -math.inf, math.nan], dtype=dtype)
    for rng in seeded(40):
        shape = [rng.choice([1, 2, 7, 17]) for _ in range(rng.randint(1, 4))]
        sizes = shape, shape, [rng.choice([1, size]) for size in shape]
        args = [values[torch.randint(len(values), size)] for size in sizes]
        actual = prelu_backward(*(relaid(arg, rng) for arg in args))
        expected = aten._prelu_kernel_backward(*args)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_prelu_backward_refuses_slopes_that_do_not_fit(dtype):
    x = torch.zeros(2, 3, dtype=dtype)
    for bad in [(x, x, x[0]), (x, x[:1], x[:1]), (x, x, x.half()), (x, x, x[:, :2])]:
        with pytest.raises(RuntimeError, match=r"expects|must match"):
            prelu_backward(*bad)


def test_operands_that_do_not_fit_are_refused(dtype):
    x = torch.zeros(3, dtype=dtype)
    for bad in [(x,), (x, x[:2]), (x, x.half())]:
        with pytest.raises(RuntimeError, match="expects 2 tensors"):
            computed("mish_backward", *bad)


def test_bits_do_not_depend_on_the_threads(dtype):
    x = torch.randn(100_003, dtype=dtype)
    on_more_threads(lambda: [computed("mish", x), computed("mish_backward", x, x)])
