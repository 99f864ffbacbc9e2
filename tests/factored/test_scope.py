"""When gradients are factored, and what that works with."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import batchrules
from batchrules.core import dispatch
from batchrules.factored import making
from tests.factored.helpers import by_factors, by_loop, is_factored, made_dense
from tools.memory import peak_bytes


def loss(weights, x):
    return F.linear(F.linear(x, weights["a"]).tanh(), weights["b"]).float().sin().sum()


def model(width=32, batch=4):
    weights = {name: torch.randn(width, width) / width**0.5 for name in "ab"}
    return weights, torch.randn(batch, 2, width)


def first_gradient():
    return vmap(grad(loss), (None, 0))(*model())["a"]


def test_only_inside_the_block_and_only_in_its_thread():
    with batchrules.factored():
        with batchrules.factored():
            assert is_factored(first_gradient())
        assert is_factored(first_gradient())
        with ThreadPoolExecutor(1) as pool:
            assert type(pool.submit(first_gradient).result()) is Tensor
    assert type(first_gradient()) is Tensor


def test_as_a_decorator():
    decorated = batchrules.factored()(first_gradient)
    assert is_factored(decorated()) and is_factored(decorated())


def test_only_weight_gradients_under_vmap():
    weights, x = model()
    with batchrules.factored():
        assert type(vmap(lambda x: x.T @ x)(x)) is Tensor
        assert type(grad(loss)(weights, x[0])["a"]) is Tensor


def test_a_thin_gradient_of_an_activation_is_left_alone():
    weights = {"a": torch.randn(32, 32), "b": torch.randn(1, 32)}
    with made_dense() as events:
        by_factors(loss, weights, torch.randn(4, 8, 32))
    assert events == []


def test_tiny_gradients_are_dense(monkeypatch):
    monkeypatch.undo()
    assert making.FEWEST_ENTRIES > 4 * 32 * 32
    assert type(by_factors(loss, *model())["a"]) is Tensor


@pytest.mark.stock
def test_the_block_installs_the_rules_if_need_be():
    with pytest.raises(ZeroDivisionError), batchrules.factored():
        assert is_factored(first_gradient())
        raise ZeroDivisionError
    assert not dispatch.is_installed()


def test_the_family_can_be_excluded():
    with batchrules.installed(exclude=["factored"]), batchrules.factored():
        assert type(first_gradient()) is Tensor


def test_an_empty_batch():
    assert by_factors(loss, *model(batch=0))["a"].sum(0).equal(torch.zeros(32, 32))


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_tracing_records_dense_gradients(mode):
    graph = make_fx(lambda *args: by_factors(loss, *args), tracing_mode=mode)(*model())
    other = model()
    assert_close(graph(*other), by_loop(loss, *other))


def test_autocast():
    weights, x = model()
    with torch.autocast("cpu", torch.bfloat16):
        wanted = by_loop(loss, weights, x)["a"].flatten(1).norm(dim=1)
        g = by_factors(loss, weights, x)["a"]
        norms = g.flatten(1).norm(dim=1)
    assert is_factored(g) and g.dtype == torch.float32
    assert_close(norms, wanted, rtol=torch.finfo(torch.bfloat16).eps, atol=0)


def test_dropout_draws_what_it_would_otherwise():
    def dropped(weights, x):
        return loss(weights, F.dropout(F.linear(x, weights["b"]), 0.5))

    weights, x = model()
    torch.manual_seed(1)
    wanted = vmap(grad(dropped), (None, 0), randomness="different")(weights, x)
    torch.manual_seed(1)
    grads = by_factors(dropped, weights, x, randomness="different")
    assert all(map(is_factored, grads.values()))
    assert_close(grads, wanted)


def test_clipping_takes_the_memory_of_a_few_gradients():
    weights, x = model(width=512, batch=32)

    def clip():
        grads = by_factors(loss, weights, x).values()
        norms = sum(g.square().sum((1, 2)) for g in grads).sqrt()
        return [(g / norms.view(-1, 1, 1)).sum(0) for g in grads]

    assert peak_bytes(clip) < 2 * sum(weight.nbytes for weight in weights.values())
