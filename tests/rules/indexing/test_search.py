import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor as T
from torch.func import vmap

import batchrules
from tests.helpers import rand
from tests.rules.indexing.helpers import check_outcome

ODD_VALUES = T([-torch.inf, -1, -0.0, 0, 1.1, 2, torch.inf, torch.nan])


@given(
    st.sampled_from([(), (0,), (2, 3)]),
    st.sampled_from([(), (0,), (3,), (9,), (4, 8)]),
    st.sampled_from([(0, 0), (0, None), (None, 0)]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.bool, torch.complex64]),
    st.booleans(),
)
def test_isin_with_nan_infinities_and_two_dtypes(shape, tests_shape, in_dims, dtype, invert):
    x, tests = (
        ODD_VALUES[torch.randint(8, size if dim is None else (3, *size))]
        for size, dim in zip((shape, tests_shape), in_dims, strict=True)
    )
    check_outcome(lambda *a: torch.isin(*a, invert=invert), x, tests.to(dtype), in_dims=in_dims)


def test_isin_assumes_unique_elements_within_a_slice_only():
    found = vmap(lambda x: torch.isin(x, torch.arange(2, 99), assume_unique=True))(T([[1, 2]] * 2))
    assert found.tolist() == [[False, True]] * 2


@pytest.mark.parametrize("number", [1, 1.5, 300])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_searchsorted_of_a_number_with_a_sorter(number, dtype):
    x = T([[2, 1, 0], [1, 5, 1]], dtype=dtype)
    check_outcome(lambda x: torch.searchsorted(x, number, side="right", sorter=x.argsort()), x)


@pytest.mark.parametrize(
    "repeats", [[[1, 2], [3, 0]], [[1, 1], [3, 1]], [[1, 1], [0, 3]], [[-1, 4], [3, 0]]]
)
def test_repeats_must_fill_the_output_size_of_their_own_slice(repeats):
    check_outcome(lambda x, r: x.repeat_interleave(r, output_size=3), rand(2, 2), T(repeats))


def test_repeats_need_no_output_size_if_their_totals_agree():
    batchrules.check(torch.repeat_interleave, rand(2, 2), T([[1, 2], [3, 0]], dtype=torch.int32))
    with pytest.raises(RuntimeError, match=r"repeat_interleave.*slices disagree.*output_size"):
        vmap(torch.repeat_interleave)(T([[1, 2], [2, 0]]))


@pytest.mark.parametrize(
    "segments",
    [
        {"offsets": T([[0, 2, 4], [0, 1, 3]])},
        {"offsets": T([[0, 2, 3], [-1, 1, 3]])},
        {"lengths": T([[2, 2], [1, 2]])},
    ],
)
def test_a_segment_cannot_reach_the_neighbour(segments):
    with pytest.raises(RuntimeError, match="leaves the data"):
        vmap(lambda x, s: torch.segment_reduce(x, "sum", unsafe=True, **s))(rand(2, 3), segments)


def test_lengths_must_cover_their_own_slice():
    lengths = T([[1, 1], [1, 2]])
    check_outcome(lambda x, n: torch.segment_reduce(x, "sum", lengths=n), rand(2, 3), lengths)
