import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.mish.default)
def forward(op, n):
    return Call(op, rand(n, n))


@example(aten.silu.default, aten.mish.default)
def under_grad(op, n):
    return Call(torch.func.grad(lambda x: op(x).sin().sum()), rand(n, n))
