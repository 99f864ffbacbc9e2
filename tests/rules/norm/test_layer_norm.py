import itertools

import pytest
import torch.nn.functional as F
from torch.func import grad, vmap

import batchrules
from tests.helpers import rand
from tools.memory import peak_bytes


def loss(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias).sin().sum()


@pytest.mark.parametrize("rows", [(), (0,), (2, 3)])
@pytest.mark.parametrize("shape", [(4,), (2, 4)])
@pytest.mark.parametrize("argnums", [(0,), (1,), (0, 1, 2)])
def test_gradients(rows, shape, argnums):
    for shared in itertools.product((0, None), repeat=2):
        parameters = [rand(*(() if dim is None else (3,)), *shape) for dim in shared]
        x = rand(3, *rows, *shape)
        batchrules.check(grad(loss, argnums), x, *parameters, in_dims=(0, *shared))


def test_a_weight_per_slice_needs_no_second_tensor():
    x, weight = rand(8, 16, 64), rand(8, 64)
    normalise = vmap(lambda x, weight: F.layer_norm(x, (64,), weight, weight))
    assert peak_bytes(lambda: normalise(x, weight)) < 1.5 * x.nbytes
