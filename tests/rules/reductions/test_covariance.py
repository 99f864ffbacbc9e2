import pytest
import torch
from torch.func import vmap

from batchrules import check
from tests.helpers import rand


def weighted(x, counts):
    return torch.cov(x, fweights=counts)


@pytest.mark.filterwarnings("ignore:cov.*degrees of freedom")
def test_one_slice_may_have_no_degree_of_freedom():
    check(weighted, rand(2, 2, 3), torch.tensor([[1, 2, 3], [0, 1, 0]]))


@pytest.mark.parametrize(("bad", "message"), [([1, -1, 3], "negative"), ([0, 0, 0], "sum to zero")])
def test_bad_weights_in_one_slice_raise(bad, message):
    with pytest.raises(RuntimeError, match=message):
        vmap(weighted)(rand(2, 2, 3), torch.tensor([[1, 2, 3], bad]))
