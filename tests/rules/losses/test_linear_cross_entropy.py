import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from batchrules import loop
from tests.helpers import rand

CHUNKED = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_per_sample_gradients_equal_those_of_the_chunked_op(reduction):
    def loss(weight, x, target):
        losses = F.linear_cross_entropy(x, weight, target, reduction=reduction, options=CHUNKED)
        return losses.sum()

    def by_autograd(weight, x, target):
        weight = weight.detach().requires_grad_()
        return torch.autograd.grad(loss(weight, x, target), weight)[0]

    targets = torch.tensor([[0, 3, 1], [2, -100, 2], [-100, -100, -100]])
    args, in_dims = (rand(4, 5), rand(3, 3, 5), targets), (None, 0, 0)
    gradients = vmap(grad(loss), in_dims)(*args)
    torch.testing.assert_close(gradients, loop(by_autograd, in_dims)(*args), equal_nan=True)
