from torch.func import grad

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.differentiated import tangent_of


def near_one(n):
    return 1 + rand(n, n) / 16


@example(aten.cumsum_, aten.cumprod_)
def last_dim(op, n):
    return Call(op, rand(n, n), -1)


@example(aten.cumprod_backward)
def gradient(op, n):
    return Call(grad(lambda x: x.cumprod(-1).sum()), near_one(n // 2))


@example(aten.cumprod_backward)
def gradient_at_zeros(op, n):
    return Call(grad(lambda x: x.cumprod(-1).sum()), near_one(n // 2).fill_diagonal_(0))


@example(aten.cumprod.default, aten.cumprod_.default)
def second_tangent_near_zero(op, n):
    slope = tangent_of(lambda x: op(x.clone(), -1)).function
    return tangent_of(slope, near_one(n // 2).fill_diagonal_(1e-6))
