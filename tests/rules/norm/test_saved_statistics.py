import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jacrev, vmap

from tests.helpers import rand

NORMS = {
    "layer": lambda x, weight: F.layer_norm(x, (4,), weight),
    "batch": lambda x, weight: F.batch_norm(x, None, None, weight, training=True),
    "instance": lambda x, weight: F.instance_norm(x, weight=weight),
    "group": lambda x, weight: F.group_norm(x, 2, weight),
    "rms": lambda x, weight: F.rms_norm(x, (4,), weight),
}


@pytest.fixture(params=NORMS)
def loss(request):
    return lambda x, weight: NORMS[request.param](x, weight).sin().sum()


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
def test_mixed_second_derivative(loss, outer):
    args = rand(2, 4, 4), rand(4)
    expected = torch.autograd.functional.hessian(loss, args)[1][0]
    torch.testing.assert_close(outer(jacrev(loss, 1), 0)(*args), expected)


@pytest.mark.parametrize("in_dims", [(0, None), (0, 0), (None, 0)])
def test_a_backward_pass_through_per_sample_gradients(loss, in_dims):
    shapes = zip([(2, 4, 4), (4,)], in_dims, strict=True)
    args = [rand(*(() if dim is None else (3,)), *shape).requires_grad_() for shape, dim in shapes]
    assert torch.autograd.gradcheck(vmap(grad(loss, 1), in_dims), args, fast_mode=True)
