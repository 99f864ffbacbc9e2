import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close

from batchrules import check
from batchrules.testing import check_derivatives
from tests.helpers import rand


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("dim", [0, 1, 2, None])
@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_ensemble(normalize, dim):
    models = [normalize(nn.Conv1d(2, 3, 4).double(), dim=dim) for _ in range(3)]
    x = rand(2, 2, 5)
    losses = torch.stack([model(x).sin().sum() for model in models])
    losses.sum().backward()
    weights, expected = {}, {}
    for name, _ in models[0].named_parameters():
        parameters = [model.get_parameter(name) for model in models]
        weights[name] = torch.stack(parameters).detach().requires_grad_()
        expected[name] = torch.stack([parameter.grad for parameter in parameters])

    def loss(weights):
        return functional_call(models[0], weights, (x,)).sin().sum()

    assert_close(vmap(loss)(weights), losses)
    assert_close(vmap(grad(loss))(weights), expected)
    vmap(loss)(weights).sum().backward()
    assert_close({name: weight.grad for name, weight in weights.items()}, expected)


@pytest.mark.parametrize("create_graph", [False, True])
def test_batched_cotangent(create_graph):
    v, g = rand(3, 4).requires_grad_(), rand(3, 1).requires_grad_()
    weight = torch._weight_norm(v, g, 0)
    check(lambda c: torch.autograd.grad(weight, (v, g), c, True, create_graph), rand(2, 3, 4))


def test_bfloat16():
    v, g = rand(2, 3, 40, dtype=torch.bfloat16), rand(2, 3, 1, dtype=torch.bfloat16)
    check(torch._weight_norm_interface, v, g)


@pytest.mark.parametrize("dim", [0, 1])
def test_derivatives(dim):
    v = rand(3, 4)
    check_derivatives(lambda v, g: torch._weight_norm(v, g, dim), v, v.sum(1 - dim, keepdim=True))
