import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap

from batchrules import check
from tests.helpers import rand


@pytest.mark.parametrize(
    ("op", "left", "right"),
    [
        (torch.addmm, (1, 2), (2, 1)),
        (torch.addmv, (1, 2), (2,)),
        (torch.addbmm, (1, 1, 2), (1, 2, 1)),
        (torch.baddbmm, (1, 1, 2), (1, 2, 1)),
    ],
)
def test_beta_zero_ignores_the_addend(op, left, right):
    addends = torch.tensor([[torch.nan], [torch.inf]], requires_grad=True)
    products = vmap(lambda addend: op(addend, torch.ones(left), torch.ones(right), beta=0))(addends)
    assert products.flatten().tolist() == [2, 2]
    assert torch.autograd.grad(products.sum(), addends)[0].tolist() == [[0], [0]]


def test_result_can_be_viewed_when_the_bias_is_batched_along_its_last_dim():
    x, weight = rand(4, 2), rand(5, 2)
    check(lambda bias: F.linear(x, weight, bias).view(-1), rand(5, 3), in_dims=1)
