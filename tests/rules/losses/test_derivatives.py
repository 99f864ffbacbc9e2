import functools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jvp, vmap
from torch.testing import assert_close

from batchrules.testing import check_derivatives
from tests.helpers import plain_grad, rand

LOSSES = {
    "mse": F.mse_loss,
    "huber": functools.partial(F.huber_loss, delta=0.7),
    "smooth_l1": functools.partial(F.smooth_l1_loss, beta=0.7),
    "hardsigmoid": lambda x, y, reduction: F.mse_loss(F.hardsigmoid(3 * x), y, reduction=reduction),
}


def test_hessian_vector_product_of_least_squares():
    x, y, w, vectors = rand(6, 3), rand(6), rand(3), rand(4, 3)
    slopes = grad(lambda w: F.mse_loss(x @ w, y))
    assert_close(jvp(slopes, (w,), (vectors[0],))[1], x.T @ x @ vectors[0] / 3)
    assert_close(vmap(lambda v: jvp(slopes, (w,), (v,))[1])(vectors), vectors @ x.T @ x / 3)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("name", LOSSES)
def test_hessians_with_a_constant_target(name, reduction):
    x, y = rand(5), rand(5)

    def loss(x):
        return LOSSES[name](x, y, reduction=reduction).sum()

    slopes, steps = plain_grad(loss), 1e-6 * torch.eye(5, dtype=x.dtype)
    expected = torch.stack([(slopes(x + h)[0] - slopes(x - h)[0]) / 2e-6 for h in steps])
    assert_close(hessian(loss)(x), expected)
    assert_close(jvp(grad(loss), (x,), (y,)), (slopes(x)[0], expected @ y))


@pytest.mark.parametrize("name", LOSSES)
def test_every_stack_of_two_derivatives(name):
    check_derivatives(LOSSES[name], rand(4), rand(4), reduction="mean")


@pytest.mark.parametrize("name", ["mse", "huber", "smooth_l1"])
def test_the_gradient_is_the_kernels_at_kinks_and_nans(name):
    x = torch.tensor([0.7, -0.7, 0, torch.nan, torch.inf], dtype=torch.float64)

    def loss(x):
        return LOSSES[name](x, torch.zeros_like(x), reduction="sum")

    found, _ = jvp(grad(loss), (x,), (torch.ones_like(x),))
    assert_close(found, plain_grad(loss)(x)[0], equal_nan=True)
