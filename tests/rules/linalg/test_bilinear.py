import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from batchrules import check, loop
from batchrules.rules.linalg import bilinear
from batchrules.testing import check_derivatives
from tests.helpers import rand
from tools.memory import peak_bytes


@pytest.mark.parametrize("rows", [(), (5,), (0,)], ids=str)
def test_gradients(rows):
    bias = rand(2)
    gradients = grad(lambda *args: F.bilinear(*args, bias).sin().sum(), (0, 1, 2))
    tensors = rand(3, *rows, 3), rand(3, *rows, 4), rand(3, 2, 3, 4)
    for in_dims in list(itertools.product([0, None], repeat=3))[:-1]:
        args = [t if dim == 0 else t[0] for t, dim in zip(tensors, in_dims, strict=True)]
        check(gradients, *args, in_dims=in_dims)


def test_derivatives():
    check_derivatives(F.bilinear, rand(2, 3), rand(2, 4), rand(2, 3, 4), rand(2))


def test_large_partial_product_is_formed_in_parts(monkeypatch):
    monkeypatch.setattr(bilinear, "_SMALL", 0)
    batch_size, rows, size = 4, 64, 16
    weight, xs = rand(size, size, size), rand(batch_size, rows, size)

    def layer(x):
        return F.bilinear(x, x, weight)

    check(layer, xs)
    check(grad(lambda x: layer(x).sin().sum()), xs)
    whole = xs.nbytes * size
    assert peak_bytes(lambda: vmap(layer)(xs)) < whole / 2


@pytest.mark.parametrize("weight", [rand(2, 3, 1), rand(2, 3, 3).float()], ids=["shape", "dtype"])
def test_refuses_what_the_loop_refuses(weight):
    for mapper in (loop, vmap):
        with pytest.raises(RuntimeError):
            mapper(lambda x: F.bilinear(x, x, weight))(rand(2, 5, 3))


def test_autocast_gives_the_loops_dtype():
    # Small integers are exact in bfloat16, so only the dtype can differ.
    weight, xs = torch.randint(-2, 3, (2, 3, 3)).float(), torch.randint(-2, 3, (4, 5, 3)).float()
    check(torch.autocast("cpu")(lambda x: F.bilinear(x, x, weight)), xs)
