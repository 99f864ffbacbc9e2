import torch
import torch.nn.functional as F

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


def operands(n):
    """An input, a weight and a bias; and how many images, channels, pixels and groups."""
    return (rand(2, 4, n * n // 8), rand(4), rand(4)), (2, 4, n * n // 8, 2)


@example(aten.native_group_norm.default)
def forward(op, n):
    tensors, sizes = operands(n)
    return Call(lambda x, *parameters: op(x.contiguous(), *parameters, *sizes, 1e-5), *tensors)


@example(aten.native_group_norm_backward.default)
def backward(op, n):
    (x, weight, bias), sizes = operands(n)

    def gradients(grad, x, weight):
        grad, x, weight = (tensor.contiguous() for tensor in (grad, x, weight))
        _, mean, rstd = aten.native_group_norm(x, weight, bias, *sizes, 1e-5)
        return op(grad, x, mean, rstd, weight, *sizes, [True] * 3)

    return Call(gradients, torch.randn_like(x), x, weight)


@example(aten.group_norm.default)
def under_grad(op, n):
    def loss(x, weight, bias):
        return F.group_norm(x, 2, weight, bias).sin().sum()

    return Call(torch.func.grad(loss, (0, 1, 2)), *operands(n)[0])
