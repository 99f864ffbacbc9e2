"""The kernels that find extremes, scatter rows and add windows equal ATen's, on every build."""

import math

import pytest
import torch

from batchrules.authoring import aten
from batchrules.native import extremes, rows, windows
from tests.native.helpers import (
    assert_close_to_rounding,
    every_dtype,
    on_more_threads,
    relaid,
    seeded,
)

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]

# On both sides of each vector width, and of four of them.
SIZES = [1, 2, 3, 7, 8, 9, 16, 17, 33, 63, 64, 70]


def with_ties_and_specials(shape, rng, dtype):
    x = torch.randn(shape, dtype=dtype).round(decimals=rng.choice([0, 3]))
    for special in rng.sample([math.nan, math.inf, -math.inf, -0.0], rng.randrange(4)):
        x[torch.rand(shape) < 0.03] = special
    return x


@pytest.mark.parametrize("op", [torch.min, torch.max])
def test_an_extreme_is_the_first_nan_or_the_first_of_equals(op, dtype):
    for rng in seeded(60):
        shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
        x, dim = with_ties_and_specials(shape, rng, dtype), rng.randrange(len(shape))
        found = extremes.index(relaid(x, rng), dim, is_max=op is torch.max)
        assert found.equal(op(x, dim, keepdim=True).indices)


@pytest.mark.parametrize("reduce", rows.REDUCTIONS)
@pytest.mark.parametrize("include_self", [False, True])
def test_rows_at_odd_sizes_and_strides(reduce, include_self, dtype):
    for rng in seeded(20):
        batch = [rng.randint(1, 3) for _ in range(rng.randrange(3))]
        size, count, width = (rng.choice(SIZES) for _ in range(3))
        x, source = (with_ties_and_specials((*batch, n, width), rng, dtype) for n in (size, count))
        index = torch.randint(size, (*rng.choice([batch, []]), 2 * count))[..., ::2]
        actual = rows.scattered(relaid(x, rng), index, relaid(source, rng), reduce, include_self)
        spelt_out = index[..., None].expand_as(source).contiguous()
        expected = x.scatter_reduce(-2, spelt_out, source, reduce, include_self=include_self)
        assert_close_to_rounding(actual, expected)


def test_a_row_out_of_range_is_never_written(dtype):
    x, index = torch.zeros(2, 3, 20, dtype=dtype), torch.tensor([-1, 3, 2**40])
    assert rows.scattered(x, index, x + 1, "sum", include_self=True).equal(x)


def test_windows_at_odd_sizes_and_strides(dtype):
    for rng in seeded(60):
        shape = [rng.randint(1, 3), *(rng.choice(SIZES) for _ in range(rng.randint(1, 2)))]
        dim = rng.randrange(1, len(shape))
        window = dim, rng.randint(1, shape[dim]), rng.choice([1, 1, 2, 3, 20])
        values = torch.randn(torch.empty(shape).unfold(*window).shape, dtype=dtype)
        actual = windows.summed(relaid(values, rng), shape, lambda x, at=window: x.unfold(*at))
        assert_close_to_rounding(actual, aten.unfold_backward(values, shape, *window))


def test_operands_that_do_not_fit_are_refused(dtype):
    x, index = torch.zeros(2, 3, 4, dtype=dtype), torch.zeros(3, dtype=torch.int64)
    for bad in [(index[:2], x), (index, x[:1]), (index, x.half()), (index.int(), x)]:
        with pytest.raises(RuntimeError, match="cannot scatter"):
            rows.scattered(x, *bad, "sum", include_self=True)
    with pytest.raises(RuntimeError, match="expected windows"):
        windows.summed(x, (2, 5), lambda x: x.unfold(1, 4, 1))
    with pytest.raises(RuntimeError, match="values to compare"):
        extremes.index(x[:, :0], 1, is_max=True)


def test_bits_do_not_depend_on_the_threads(dtype):
    x, index = torch.randn(7, 301, 70, dtype=dtype), torch.randint(301, (7, 301))
    on_more_threads(lambda: [extremes.index(x, dim, is_max=True) for dim in range(3)])
    on_more_threads(lambda: rows.scattered(x, index, x, "sum", include_self=True))
    on_more_threads(lambda: windows.summed(x, (7, 370), lambda x: x.unfold(1, 70, 1)))
