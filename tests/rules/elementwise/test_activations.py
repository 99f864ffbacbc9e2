import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import functional
from torch.func import grad, hessian, jacrev, vmap

from batchrules.authoring import aten
from tests.helpers import rand

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu by tanh": functools.partial(F.gelu, approximate="tanh"),
    "softplus": functools.partial(F.softplus, beta=3, threshold=2),
    "mish": F.mish,
}


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_rows_that_share_slopes_equal_plain_autograds(activation):
    xs, weight = rand(3, 5), rand(5, 4)

    def net(x):
        return activation(activation(x) @ weight)

    def energy(x):
        return net(x).square().sum()

    expected = torch.stack([functional.jacobian(net, x) for x in xs])
    torch.testing.assert_close(vmap(jacrev(net))(xs), expected)
    expected = torch.stack([functional.hessian(energy, x) for x in xs])
    torch.testing.assert_close(vmap(hessian(energy))(xs), expected)
    torch.testing.assert_close(vmap(jacrev(jacrev(energy)))(xs), expected)


def test_half_precision_rounds_once():
    grads, x = rand(8, 64).bfloat16(), rand(64).bfloat16()
    expected = torch.stack([aten.gelu_backward(grad, x) for grad in grads])
    assert torch.equal(vmap(aten.gelu_backward, (0, None))(grads, x), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("models", [2, 3])
@pytest.mark.parametrize("reduce", [torch.sum, torch.linalg.vector_norm])
def test_per_sample_gradients_of_a_prelu_ensemble(reduce, models):
    """With as many models as samples, PyTorch's rule pairs them up and does not raise."""
    slopes, xs = rand(models, 2), rand(3, 1, 2, 4)

    def loss(slope, x):
        return reduce(F.prelu(x, slope))

    def plain(slope, x):
        return functional.jacobian(lambda slope: loss(slope, x), slope)

    expected = torch.stack([torch.stack([plain(slope, x) for x in xs]) for slope in slopes])
    models_outside = vmap(vmap(grad(loss), (None, 0)), (0, None))
    samples_outside = vmap(vmap(grad(loss), (0, None)), (None, 0), out_dims=1)
    for nested in (models_outside, samples_outside):
        torch.testing.assert_close(nested(slopes, xs), expected)
