import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.mish.default)
def forward(op, n):
    return Call(op, rand(n, n))


@example(aten.silu.default, aten.mish.default)
def under_grad(op, n):
    return Call(torch.func.grad(lambda x: op(x).sin().sum()), rand(n, n))


@example(aten.gelu_backward.default, aten.softplus_backward.default, aten.mish_backward.default)
def of_one_input(op, n):
    options, x = (2, 20) if op is aten.softplus_backward.default else (), rand(n, n)
    return Call(lambda grad: op(grad, x, *options), rand(n, n))


@example(aten._prelu_kernel.default, aten._prelu_kernel_backward.default)
def slope_per_channel(op, n):
    count = 1 if op is aten._prelu_kernel.default else 2
    return Call(op, *rand(count, 2, 2, n * n // 4), rand(1, 2, 1))
