import pytest
import torch
from torch.func import grad, vmap

from batchrules import check
from tests.helpers import rand


def test_roll_leaves_scalars_where_they_are():
    assert vmap(lambda x: x.roll(1))(torch.tensor([1.0, 2, 3])).tolist() == [1, 2, 3]


def test_roll_of_a_scalar_has_no_dims():
    with pytest.raises(IndexError):
        vmap(lambda x: x.roll(1, 0))(rand(3))


@pytest.mark.parametrize("triangle", [torch.tril, torch.triu])
def test_a_batch_of_vectors_is_no_matrix(triangle):
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        vmap(triangle)(rand(3, 4))


def test_take_along_dim_flattens_slices_with_gaps():
    check(torch.take_along_dim, rand(4, 3, 2), torch.randint(8, (2, 3, 2)), in_dims=1)


@pytest.mark.parametrize("where", [torch.tensor(3), torch.tensor([1, -1])])
def test_tensor_split_under_grad(where):
    gradient = grad(lambda x: x.tensor_split(where)[1].sin().sum())
    check(gradient, rand(3, 5))


def test_tensor_split_takes_batched_indices_only_where_they_agree():
    check(torch.tensor_split, rand(2, 5), torch.tensor([[1, 3], [1, 3]]))
    with pytest.raises(RuntimeError, match="slices disagree"):
        vmap(torch.tensor_split)(rand(2, 5), torch.tensor([[1, 3], [1, 4]]))
