import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from batchrules import loop
from tests.helpers import rand

pytestmark = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in torch 2.13")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_per_sample_gradients_equal_those_of_the_chunked_op(reduction):
    chunked = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)

    def loss(weight, x, target):
        losses = F.linear_cross_entropy(x, weight, target, reduction=reduction, options=chunked)
        return losses.sum()

    def by_autograd(weight, x, target):
        weight = weight.detach().requires_grad_()
        return torch.autograd.grad(loss(weight, x, target), weight)[0]

    targets = torch.tensor([[0, 3, 1], [2, -100, 2], [-100, -100, -100]])
    args, in_dims = (rand(4, 5), rand(3, 3, 5), targets), (None, 0, 0)
    gradients = vmap(grad(loss), in_dims)(*args)
    torch.testing.assert_close(gradients, loop(by_autograd, in_dims)(*args), equal_nan=True)
