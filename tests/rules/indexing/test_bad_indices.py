"""An index that is negative or out of range does what it does in the loop."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import vmap

from batchrules.core.batched import Batched
from batchrules.rules.indexing import indices, whole_rows
from tests.helpers import rand
from tests.rules.indexing.helpers import check_outcome

pytestmark = pytest.mark.filterwarnings("ignore")

SIZE = 3


def wide(index, source):
    expanded = index.view(-1, *[1] * (source.dim() - 1)).expand_as(source)
    # In eager mode, gather and scatter misread an expanded int32 index.
    return expanded if index.dtype == torch.int64 else expanded.contiguous()


# Each takes a tensor of SIZE rows, two indices, and two rows.
CALLS = {
    "index_select": lambda x, i, s: x.index_select(0, i),
    "index_add": lambda x, i, s: x.index_add(0, i, s),
    "index_add_": lambda x, i, s: x.index_add_(0, i, s, alpha=2),
    "index_copy": lambda x, i, s: x.index_copy(0, i, s),
    "index_copy_": lambda x, i, s: x.index_copy_(0, i, s),
    "index_fill": lambda x, i, s: x.index_fill(0, i, 7),
    "index_fill_": lambda x, i, s: x.index_fill_(0, i, s.sum()),
    "index_reduce": lambda x, i, s: x.index_reduce(0, i, s, "mean"),
    "index_reduce_": lambda x, i, s: x.index_reduce_(0, i, s, "amax", include_self=False),
    "gather": lambda x, i, s: x.gather(0, wide(i, s)),
    "scatter_": lambda x, i, s: x.scatter_(0, wide(i, s), s),
    "scatter_add": lambda x, i, s: x.scatter_add(0, wide(i, s), s),
    "scatter_reduce": lambda x, i, s: x.scatter_reduce(0, wide(i, s), s, "amin"),
    "take": lambda x, i, s: x.take(i * (x.numel() // SIZE)),
    "put": lambda x, i, s: x.put(i * (x.numel() // SIZE), s.flatten()[:2]),
    "put_": lambda x, i, s: x.put_(i * (x.numel() // SIZE), s.flatten()[:2], accumulate=True),
    "embedding": lambda x, i, s: F.embedding(i, x.view(SIZE, -1)),
    "embedding_renorm_": lambda x, i, s: torch.embedding_renorm_(x.view(SIZE, -1), i, 0.5, 1.0),
}


@pytest.fixture(autouse=True)
def rows_at_any_size(monkeypatch):
    monkeypatch.setattr(whole_rows, "MIN_ELEMENTS", 1)


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=20)
@given(
    stray=st.integers(-SIZE - 2, 2 * SIZE) | st.sampled_from([2**62, -(2**63) // 32]),
    victim=st.integers(0, 2),
    row=st.sampled_from([(), (2,), (whole_rows.MIN_WIDTH,)]),
    shared=st.sampled_from([None, None, 0, 1]),
)
def test_a_stray_index_behaves_as_in_the_loop(name, stray, victim, row, shared):
    args = [rand(3, SIZE, *row), torch.tensor([[0, 1], [1, 2], [2, 0]]), rand(3, 2, *row)]
    args[1][victim, 1] = stray
    in_dims = [0, 0, 0]
    if shared == 1 or (shared == 0 and not name.endswith("_")):
        args[shared], in_dims[shared] = args[shared][victim], None
    check_outcome(CALLS[name], *args, in_dims=tuple(in_dims))


@pytest.mark.parametrize("name", CALLS)
def test_a_stray_index_under_two_vmaps_raises_before_writing(name):
    x, index = rand(2, 2, SIZE, whole_rows.MIN_WIDTH), torch.zeros(2, 2, 2, dtype=torch.int64)
    index[0, 1, 0], before = SIZE, x.clone()
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        vmap(vmap(CALLS[name]))(x, index, rand(2, 2, 2, whole_rows.MIN_WIDTH))
    assert torch.equal(x, before)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float32])
def test_index_dtypes_are_those_of_the_loop(name, dtype):
    index = torch.tensor([[0, 1], [2, 0]], dtype=dtype)
    check_outcome(
        CALLS[name], rand(2, SIZE, whole_rows.MIN_WIDTH), index, rand(2, 2, whole_rows.MIN_WIDTH)
    )


def test_the_error_names_the_index_as_the_slice_has_it():
    with pytest.raises(IndexError, match="index 3 is out of bounds for dimension 0 with size 3"):
        vmap(CALLS["index_copy"])(rand(2, 3), torch.tensor([[0, 1], [0, 3]]), rand(2, 2))


def test_offset_sends_strays_past_the_last_slice():
    index = Batched(torch.tensor([[0, 3, -1], [2, -3, 0]], dtype=torch.int32))
    assert indices.offset(index, 3).tolist() == [[0, 6, 6], [5, 6, 3]]
