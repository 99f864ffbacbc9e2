import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vjp, vmap

import batchrules
from batchrules.testing import check_rule
from tests.helpers import rand
from tools.served import served


def normalise(x, weight, bias):
    return F.group_norm(x, 2, weight, bias)


def loss(*args):
    return normalise(*args).sin().sum()


@pytest.mark.parametrize("shape", [(1, 4, 3, 2), (2, 4, 3), (3, 4)], ids=str)
@pytest.mark.parametrize("argnums", [0, 2, (1, 2)], ids=str)
def test_per_sample_gradients(shape, argnums):
    check_rule(grad(loss, argnums), rand(*shape), rand(4), rand(4))


def test_grad_reaches_the_fused_backward():
    with served(torch.ops.aten.native_group_norm_backward.default) as seen:
        vmap(grad(loss), (0, None, None))(rand(3, 1, 4, 2), rand(4), rand(4))
    assert [entry.family for entry in seen] == ["group_norm"]


def test_autograd_outside_differentiates_the_gradients():
    slopes = vmap(grad(loss, (0, 1, 2)), (0, None, None))
    args = [x.requires_grad_() for x in (rand(2, 1, 4, 2), rand(4), rand(4))]
    assert torch.autograd.gradcheck(slopes, args)


def test_a_pullback_can_be_differentiated_later():
    weight, bias = rand(4), rand(4)

    def twice(x, cotangent):
        pull_back = vjp(normalise, x, weight, bias)[1]
        # A pullback is linear, so its derivative is itself.
        return torch.sub(*(g[0] for g in jvp(pull_back, (cotangent,), (cotangent,))))

    difference = vmap(twice)(*rand(2, 3, 1, 4, 2))
    torch.testing.assert_close(difference, torch.zeros_like(difference))


def test_groups_that_do_not_divide_the_channels():
    for mapping in (batchrules.loop, vmap):
        with pytest.raises(RuntimeError):
            mapping(grad(loss), (0, None, None))(rand(2, 1, 3, 2), rand(3), rand(3))
