"""Programs that the loop runs, and that a rule could make raise."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian as plain_hessian
from torch.autograd.functional import jacobian as plain_jacobian
from torch.func import grad, hessian, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from batchrules import loop
from tests.harm.helpers import plain_grad
from tests.helpers import rand
from tools.harm import with_fallback


def test_view_after_layer_norm_under_jvp():
    def f(x):
        return norm(linear(x).transpose(1, 2)).view(-1)

    norm, linear, x = nn.LayerNorm(3).double(), nn.Linear(4, 4).double(), rand(2, 3, 4)
    assert_close(jvp(f, (x,), (x,)), torch.autograd.functional.jvp(f, x, x))


def test_view_after_batch_norm_under_hessian():
    def f(x):
        return F.batch_norm(x.transpose(0, 2), None, None, training=True).view(-1).sin().sum()

    x = rand(2, 3, 4)
    assert_close(hessian(f)(x), plain_hessian(f, x))


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_view_after_index_reduce_under_grad():
    def f(x):
        return x.T.index_reduce(0, torch.tensor([0, 0, 1, 2]), x.T, "prod").view(-1).sum()

    x = rand(3, 4)
    assert_close(grad(f)(x), plain_grad(f, x.requires_grad_()))


def test_sparse_clone_under_jvp():
    a, x, tangent = torch.eye(3).to_sparse(), torch.randn(3), torch.randn(3)
    assert_close(jvp(lambda x: a.clone().to_dense() @ x, (x,), (tangent,)), (x, tangent))


def test_vectorized_jacobian_of_the_gradient_of_a_recurrent_network():
    def f(x):
        return network(x)[0].square().sum()

    network, x = nn.GRU(3, 4).double(), rand(3, 1, 3)
    with with_fallback():
        assert_close(plain_jacobian(grad(f), x, vectorize=True), plain_hessian(f, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_does_not_keep_the_example():
    a, b = torch.randn(2, 3, 4, 4)
    with with_fallback():
        traced = torch.jit.trace(lambda x: vmap(torch.tril)(x), a)
    assert_close(traced(b), b.tril())


def test_make_fx_of_bincount():
    x, other = torch.tensor([[[0, 1, 3], [3, 3, 2]], [[3, 1, 1], [0, 3, 2]]])
    with with_fallback():
        graph = make_fx(lambda x: vmap(torch.bincount)(x))(x)
    assert_close(graph(x), loop(torch.bincount)(x))
    assert_close(graph(other), loop(torch.bincount)(other))


def test_embedding_with_float8_tables():
    args = torch.randint(4, (3, 2)), torch.randn(3, 4, 5).to(torch.float8_e4m3fn)
    assert_close(vmap(F.embedding)(*args), loop(F.embedding)(*args))


def test_a_number_plus_the_scalar_slices_of_an_empty_batch():
    assert vmap(lambda x: sum([x.sum()]))(rand(0, 4)).shape == (0,)


def test_conv_tbc_backward_does_not_loop():
    def f(x):
        return torch.conv_tbc(x, weight, bias, 1)

    x, weight, bias = rand(5, 2, 3), rand(2, 3, 4), rand(4)
    assert_close(jacrev(f)(x), plain_jacobian(f, x))


def test_backward_to_an_attention_bias_through_grad():
    """PyTorch picks a kernel that has no gradient for the bias."""
    q, bias = rand(1, 2, 3, 4).requires_grad_(), rand(3, 3).requires_grad_()
    got = grad(lambda q: F.scaled_dot_product_attention(q, q, q, bias).square().sum())(q.detach())
    expected = plain_grad(lambda q: ((q @ q.mT / 2 + bias).softmax(-1) @ q).square().sum(), q)
    assert_close(*(torch.autograd.grad(y.sum(), bias) for y in (got, expected)))
