"""Derivatives of every order and mode, and the work that they take."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.func import functionalize, grad, jacrev, jvp, vjp, vmap
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from batchrules import loop, native
from batchrules.testing import check_derivatives
from tests.helpers import rand
from tests.rules.recurrent.models import (
    CELLS,
    FEATURES,
    HIDDEN,
    NETWORKS,
    eager_grads,
    functional,
    score,
    transformed_grads,
    variations,
    weights_of,
)
from tools.memory import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize("kind", [*NETWORKS, *CELLS])
def test_derivatives_equal_finite_differences(kind):
    module = {**NETWORKS, **CELLS}[kind]().double()
    x = rand(3, FEATURES)
    state = module(x)[1] if kind in NETWORKS else module(x)
    check_derivatives(functional(module), weights_of(module), x, state)


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("in_dims", [(None, 0), (0, None)], ids=["samples", "ensemble"])
def test_double_backward_outside_vmap(kind, in_dims):
    module = NETWORKS[kind](bidirectional=True).double()
    sample = weights_of(module), rand(3, 2, FEATURES)
    args = [x if dim is None else variations(x) for x, dim in zip(sample, in_dims, strict=True)]

    def penalty(mapper):
        def run(*args):
            results = mapper(functional(module), in_dims)(*args)
            return torch.autograd.grad(score(results), tree_leaves(args), create_graph=True)

        return run

    assert_close(eager_grads(penalty(vmap))(*args), eager_grads(penalty(loop))(*args))


@pytest.mark.parametrize("outer", [torch.func.jacfwd, jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, jacrev])
def test_hessian_of_float32_lstm(outer, inner):
    module, x = NETWORKS["lstm"](), torch.randn(3, FEATURES)

    def loss(x):
        return module(x)[0].sin().sum()

    actual = outer(inner(loss))(x)
    module.double()
    expected = torch.autograd.functional.hessian(loss, x.double())
    assert_close(actual, expected.float())


@pytest.mark.parametrize("kind", NETWORKS)
def test_jacrev_under_no_grad(kind):
    module, x = NETWORKS[kind](), torch.randn(3, FEATURES)
    expected = jacobian(lambda x: module(x)[0], x)
    with torch.no_grad():
        assert_close(jacrev(lambda x: module(x)[0])(x), expected)


def test_no_grad_inside_grad_holds_for_outer_derivatives():
    module, x = NETWORKS["gru"]().double(), rand(3, FEATURES)

    def loss(x):
        with torch.no_grad():
            constant = module(x)[0].sum()
        return constant * x.sum()

    assert not grad(lambda x: grad(loss)(x).sum())(x).any()


def test_jvp_of_a_pullback_that_was_made_without_it():
    module, tangent = NETWORKS["gru"]().double(), rand(3, HIDDEN)

    def by_jvp(x):
        pull_back = vjp(lambda x: module(x)[0], x)[1]
        return jvp(pull_back, (torch.zeros_like(tangent),), (tangent,))[1]

    def by_autograd(x):
        return torch.autograd.grad(module(x)[0], x, tangent, create_graph=True)

    x = rand(3, FEATURES)
    assert_close(transformed_grads(by_jvp)(x), eager_grads(by_autograd)(x))


def test_dual_tensors_outside_vmap():
    module, xs = NETWORKS["gru"]().double(), rand(2, 3, FEATURES)
    with forward_ad.dual_level():
        duals = forward_ad.make_dual(xs, torch.randn_like(xs))
        actual, expected = (forward_ad.unpack_dual(m(module)(duals)[0]) for m in (vmap, loop))
    assert_close(actual, expected)


def test_functionalize():
    module, xs = NETWORKS["lstm"]().double(), rand(2, 3, FEATURES)
    assert_close(functionalize(vmap(module))(xs), loop(module)(xs))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_weight_gradients_are_formed_once(kind):
    module = NETWORKS[kind]()
    per_sample = vmap(grad(lambda *args: score(functional(module)(*args))), (None, 0))
    with profile() as calls, native.disabled():  # The C++ kernel leaves ATen no product at all.
        per_sample(weights_of(module), torch.randn(4, 9, FEATURES))
    assert sum(call.name == "aten::bmm" for call in calls.events()) == 2


def test_backward_outside_vmap_forms_no_gradient_per_slice():
    module, xs = torch.nn.GRU(64, 64), torch.randn(32, 2, 64)
    one_copy = sum(tree_leaves(tree_map(lambda w: w.nbytes, weights_of(module))))
    assert peak_bytes(lambda: score(vmap(module)(xs)).backward()) < len(xs) * one_copy / 2
