"""Inputs on which a formula could lose digits that eager keeps."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vjp, vmap

from batchrules import loop
from tests.harm.helpers import plain_grad, relative_error
from tools.fuzz import formulas


def sample(image, grid):
    return F.grid_sample(image, grid, padding_mode="border", align_corners=False)


def test_a_bfloat16_lstm_with_a_long_memory_does_not_drift():
    lstm, x = nn.LSTM(8, 32).requires_grad_(False), torch.randn(500, 2, 8).bfloat16()
    lstm.bias_hh_l0[32:64] += 5
    lstm.bias_hh_l0[:32] -= 3
    exact = lstm.bfloat16().double()(x.double())[0]
    lstm.bfloat16()
    got = vjp(lambda x: lstm(x)[0], x)[0]
    assert relative_error(got, exact) < 2 * relative_error(lstm(x)[0], exact)


def test_the_grid_gradient_of_a_wide_image_with_an_offset():
    def loss(grid, image):
        return (sample(image, grid) * weights).sum()

    @loop
    def looped(grid, image):
        return plain_grad(lambda grid: loss(grid, image), grid.requires_grad_()).detach()

    image, grid = torch.randn(2, 1, 32, 8, 8) + 1000, torch.randn(2, 1, 50, 50, 2) / 2
    weights = torch.randn(1, 32, 50, 50)
    exact = looped(grid.double(), image.double())
    got = vmap(grad(loss))(grid, image)
    assert relative_error(got, exact) < 4 * relative_error(looped(grid, image), exact)


def test_the_second_grid_derivative_of_an_image_with_an_offset():
    def exact_sum(grid):
        return formulas.grid_sample(image.double(), grid, "border", False).sum()

    image, grid = torch.randn(1, 4, 8, 8) + 1000, torch.randn(1, 50, 50, 2) / 2
    got = grad(lambda g: grad(lambda g: sample(image, g).sum())(g).square().sum())(grid)
    wide = grid.double().requires_grad_()
    exact = plain_grad(lambda g: plain_grad(exact_sum, g).square().sum(), wide).detach()
    assert relative_error(got, exact) < 5e-6
