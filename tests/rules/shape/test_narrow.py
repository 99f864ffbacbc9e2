import operator

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import batchrules
from tests.helpers import rand


def window(x, start):
    return x.narrow(-1, start, 2)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_values_and_gradients_at_starts_from_either_end(dtype):
    x, starts = rand(4, 3, 5), torch.tensor([3, 0, -5, -2], dtype=dtype)
    batchrules.check(window, x, starts)
    batchrules.check(grad(lambda *args: window(*args).sin().sum()), x[0], starts, in_dims=(None, 0))


@pytest.mark.parametrize("start", [4, 5, 6, -1, -6, 1.0, [1]])
def test_refuses_what_the_loop_refuses(start):
    x, start = rand(2, 5), torch.tensor(start)
    with pytest.raises((IndexError, RuntimeError)) as in_loop:
        window(x[1], start)
    with pytest.raises(in_loop.type):
        vmap(window)(x, torch.stack([torch.zeros_like(start), start]))


def test_a_shared_start_gives_a_view():
    batchrules.check(lambda x: window(x, torch.tensor(1)).zero_(), rand(3, 5))


def assign(w):
    w[1] = 7


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.copy_(torch.ones(2)),
        lambda w: w.T.unbind()[0].add_(1).mul_(2),
        lambda w: operator.imod(w, 0.5),
        lambda w: F.relu(w, inplace=True),
        lambda w: w.clone().zero_(),
        assign,
    ],
)
def test_writes_reach_the_source(write, mode):
    def fn(x, start):
        write(window(x, start))
        return x

    with mode():
        batchrules.check(fn, rand(3, 4, 5), torch.tensor([3, 0, -2]))


def test_the_gradient_of_a_write():
    def loss(x, new, start):
        cache = x.clone()
        window(cache, start).mul_(new)
        return cache.sin().sum()

    batchrules.check(grad(loss, (0, 1)), rand(3, 5), rand(3, 2), torch.tensor([3, 0, 1]))


def test_a_write_to_a_shared_source_is_refused():
    x = torch.ones(5)
    with pytest.raises(RuntimeError, match="not batched"):
        vmap(lambda start: window(x, start).zero_())(torch.tensor([3, 0]))
    assert x.all()


def test_vmap_returns_an_ordinary_tensor():
    assert type(vmap(window)(rand(2, 5), torch.tensor([3, 0]))) is torch.Tensor
