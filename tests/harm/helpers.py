"""References in plain autograd, and measures that are the same from run to run."""

import torch


def plain_grad(f, x):
    return torch.autograd.grad(f(x), x, create_graph=True)[0]


def relative_error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())
