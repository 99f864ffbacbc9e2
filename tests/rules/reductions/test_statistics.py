import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor as T
from torch.func import vmap

import batchrules
from batchrules.testing import check_derivatives
from tests.helpers import rand
from tests.rules.indexing.helpers import check_outcome

FLOATS = st.sampled_from([torch.float32, torch.float64])
ODD = st.sampled_from([0.0, torch.nan, torch.inf, -torch.inf])


def on_a_grid(dtype, step, steps):
    """Many of these lie on the edge of a bin, where rounding decides."""
    return ((torch.randint(steps + 1, (8, 40)) + torch.randint(-9, 9, (8, 1))) * step).to(dtype)


def test_bincount_has_the_length_that_all_slices_agree_on():
    assert vmap(torch.bincount)(T([[0, 2], [2, 2]])).tolist() == [[1, 0, 1], [0, 0, 2]]
    covered = vmap(lambda x: x.bincount(minlength=3))(T([[0, 0], [2, 1]]))
    assert covered.tolist() == [[2, 0, 0], [0, 1, 1]]


def test_bincount_says_how_to_fix_its_length():
    with pytest.raises(RuntimeError, match=r"bincount.*slices disagree.*minlength"):
        vmap(lambda x: x.bincount(minlength=2))(T([[0, 0], [2, 1]]))


@pytest.mark.parametrize(
    "x", [T([[0, 1], [-1, 1]]), T([[255], [255]]).byte(), T([[], []]).long(), rand(2, 2), T([1, 1])]
)
@pytest.mark.parametrize("weights", [None, torch.float16, torch.float32])
def test_bincount_on_odd_input(x, weights):
    check_outcome(lambda x: x.bincount(weights and x.to(weights), minlength=2), x)


@settings(max_examples=60)
@given(
    FLOATS | st.sampled_from([torch.bfloat16, torch.float16]),
    st.sampled_from([0.1, 1, 1 / 3, 7.7]),
    st.integers(1, 30),
    st.sampled_from([(0, 0), (0, 0), (-0.3, 2.7), (2, 2), (3, 1), (0, torch.inf)]),
    ODD,
)
def test_histc_rounds_into_the_bins_of_the_loop(dtype, step, bins, bounds, odd):
    x = on_a_grid(dtype, step, bins)
    x[1, 0] = odd
    check_outcome(lambda x: x.histc(bins, *bounds), x)


@settings(max_examples=60)
@given(
    FLOATS,
    st.sampled_from([0.1, 1, 1 / 3, 7.7]),
    st.integers(1, 30),
    st.sampled_from([None, None, (-0.3, 2.7), (2, 2), (3, 1)]),
    ODD,
    st.booleans(),
)
def test_histogram_rounds_into_the_bins_of_the_loop(dtype, step, bins, bounds, odd, density):
    x = on_a_grid(dtype, step, bins)
    x[1, 0] = odd
    check_outcome(lambda x: tuple(x.histogram(bins, range=bounds, density=density)), x)


@pytest.mark.parametrize(
    "x", [T([[0.0, 0], [2**30, 2**30], [1, 2]]), torch.ones(2, 0), T([1.0, 2])]
)
def test_histograms_of_slices_without_a_spread(x):
    batchrules.check(lambda x: x.histc(4), x)
    batchrules.check(lambda x: tuple(x.histogram(2)), x)


def test_histogram_with_infinite_edges():
    edges, x = T([-torch.inf, 0, torch.inf]), T([[-torch.inf, 0], [torch.inf, torch.nan]])
    assert vmap(lambda x: x.histogram(edges).hist)(x).tolist() == [[1, 1], [0, 1]]


@settings(max_examples=80)
@given(
    st.sampled_from([torch.quantile, torch.nanquantile]),
    st.sampled_from([(), (0,), (1,), (5,), (3, 4)]),
    st.sampled_from([(), (0,), (3,), (1, 1)]),
    st.sampled_from([None, 0, -1, 2]),
    st.booleans(),
    st.sampled_from(["linear", "lower", "higher", "midpoint", "nearest"]),
    st.sampled_from([(0, None), (None, 0), (0, 0)]),
    ODD,
)
def test_quantiles(op, shape, q_shape, dim, keepdim, interpolation, in_dims, odd):
    x, q = rand(3, *shape), torch.randint(9, (3, *q_shape)).double() / 8
    x.view(-1)[:2] = odd
    args = (arg[0] if d is None else arg for arg, d in zip((x, q), in_dims, strict=True))
    check_outcome(
        lambda x, q: op(x, q, dim, keepdim, interpolation=interpolation), *args, in_dims=in_dims
    )


@pytest.mark.parametrize("interpolation", ["lower", "higher", "nearest"])
def test_quantile_ranks_round_as_in_the_loop(interpolation):
    x, q = torch.randn(2, 11), torch.arange(21) / 20
    batchrules.check(lambda x: x.quantile(q, interpolation=interpolation), x)
    batchrules.check(lambda q: x[0].quantile(q, interpolation=interpolation), q)


@pytest.mark.parametrize("q", [1.5, -0.1, torch.nan])
def test_one_quantile_out_of_range_is_refused(q):
    with pytest.raises(RuntimeError, match=r"range \[0, 1\]"):
        vmap(torch.quantile)(torch.ones(2, 3), T([0.5, q]))
    with pytest.raises(RuntimeError, match=r"range \[0, 1\]"):
        vmap(lambda x: x.quantile(q))(torch.ones(2, 3))


def test_derivatives_of_quantiles_in_the_data_and_in_q():
    check_derivatives(torch.quantile, T([3.0, 1, 7, 15]), T([0.45, 0.8]))
