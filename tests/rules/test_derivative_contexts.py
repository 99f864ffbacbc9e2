"""The routes for higher derivatives under the other things that may be going on."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import functionalize, grad, jvp, vmap
from torch.testing import assert_close

import batchrules
from tests.rules.derivative_checks import gradient


def everything(x):
    sampled = F.grid_sample(x[None, None], x[None, None, :, :2], align_corners=False)
    attended = F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)
    parts = sampled, attended, torch.cdist(x, x.cos(), 3), torch.pdist(x), x.cumprod(0)
    return sum(part.sin().sum() for part in parts)


def tangent(x):
    return jvp(everything, (x,), (x.cos(),))[1]


def curvature(x):
    return jvp(grad(everything), (x,), (x.cos(),))[1]


both_orders = pytest.mark.parametrize("fn", [tangent, curvature])


@both_orders
def test_compiles_to_one_graph(fn):
    x = torch.rand(2, 4, 3)
    assert_close(torch.compile(vmap(fn), backend="aot_eager", fullgraph=True)(x), vmap(fn)(x))


@both_orders
def test_under_no_grad_and_functionalize(fn):
    x = torch.rand(4, 3)
    expected = fn(x)
    assert_close(functionalize(fn)(x), expected)
    with torch.no_grad():
        assert_close(fn(x), expected)


def test_autocast_does_not_reach_the_formulas():
    def slopes(x):
        result, pullback = torch.func.vjp(lambda x: torch.cdist(x, x.cos(), 3), x)
        return jvp(pullback, (result,), (result,))[1], jvp(torch.cdist, (x, -x), (x, x))[1]

    x = torch.rand(30, 3)
    expected = slopes(x)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_close(slopes(x), expected)


def test_functionalize_of_a_recorded_gradient():
    x = torch.rand(4, 3, requires_grad=True)
    assert_close(functionalize(gradient(everything, 1))(x), gradient(everything, 1)(x))


def test_the_family_can_be_excluded():
    with batchrules.installed(exclude=["derivatives"]), pytest.raises(NotImplementedError):
        tangent(torch.rand(4, 3))
