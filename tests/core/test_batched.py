import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchrules import Batched
from tests.helpers import rand


def test_shape_and_dims_are_those_of_one_slice():
    x = Batched(rand(2, 5, 3), -2)
    assert (x.shape, x.ndim, x.dim, x.batch_size, x.is_shared) == ((2, 3), 2, 1, 5, False)
    assert repr(x) == "Batched(5 x (2, 3), dim=1, torch.float64)"


def test_move_is_a_view():
    value = rand(2, 5, 3)
    x = Batched(value, 1)
    assert torch.equal(x.move(), value.transpose(0, 1))
    assert x.move(-1).shape == (2, 3, 5)
    assert x.move(ndim=4).shape == (5, 1, 1, 2, 3)
    assert x.move().data_ptr() == value.data_ptr()


def test_a_shared_operand_broadcasts_when_moved_and_has_stride_zero_when_expanded():
    x = Batched(rand(2, 3), None, batch_size=5)
    assert x.move().shape == (1, 2, 3)
    assert (x.expand(1).shape, x.expand(1).stride(1)) == ((2, 5, 3), 0)
    assert Batched(rand(1, 3), None, batch_size=5).merge(0).stride(0) == 0


def test_merge_goes_slice_after_slice_or_interleaves():
    x = Batched(torch.tensor([[1, 2], [3, 4], [5, 6]]))
    assert x.merge().tolist() == [1, 2, 3, 4, 5, 6]
    assert x.merge(inner=True).tolist() == [1, 3, 5, 2, 4, 6]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=3), st.booleans(), st.data())
def test_split_undoes_merge(shape, inner, data):
    batch_dim = data.draw(st.integers(0, len(shape)))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = Batched(rand(*shape[:batch_dim], 4, *shape[batch_dim:]), batch_dim)
    back = Batched.split(x.merge(dim, inner=inner), dim, 4, inner=inner)
    assert torch.equal(back.move(), x.move())


def test_a_dim_out_of_range_is_refused_as_in_eager():
    with pytest.raises(IndexError, match=r"range of \[-2, 1\], but got 2"):
        Batched(rand(5, 2, 3)).merge(2)
    assert Batched(rand(5)).physical_dim(-1) == 1
