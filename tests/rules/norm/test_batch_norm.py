import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from batchrules import check
from tests.helpers import rand


def train(x, mean, var):
    return F.batch_norm(x, mean, var, training=True)


def test_statistics_batched_along_their_last_dim_are_updated():
    mean, var = torch.zeros(2, 2), torch.ones(2, 2)
    vmap(train, (0, 1, 1))(torch.arange(8.0).view(2, 2, 2), mean, var)
    torch.testing.assert_close(mean, torch.tensor([[0.1, 0.5], [0.2, 0.6]]))
    torch.testing.assert_close(var, torch.full((2, 2), 1.1))


def test_statistics_are_updated_under_grad():
    gradient = grad(lambda x, mean, var: train(x, mean, var).sin().sum())
    check(gradient, rand(3, 4, 2), rand(2, 3), rand(2, 3).exp(), in_dims=(0, 1, 1))


@pytest.mark.parametrize("in_dims", [(0, None, None), (0, 0, None), (None, None, 0)])
def test_shared_statistics_are_refused_and_untouched(in_dims):
    args = [rand(3, 4, 2), rand(3, 2), rand(3, 2).exp()]
    args = [arg if dim == 0 else arg[0] for arg, dim in zip(args, in_dims, strict=True)]
    before = [arg.clone() for arg in args]
    with pytest.raises(RuntimeError, match="running_mean"):
        vmap(train, in_dims)(*args)
    torch.testing.assert_close(args, before)


def test_statistics_may_be_shared_where_they_are_only_read():
    def evaluate(x, mean, var):
        return torch.ops.aten._native_batch_norm_legit(x, None, None, mean, var, False, 0.1, 1e-5)

    check(evaluate, rand(3, 4, 2), rand(2), rand(2).exp(), in_dims=(0, None, None))
