import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.item, aten._local_scalar_dense, aten.is_nonzero)
def guard(op, n):
    return Call(lambda x: x * op((x.abs() < 100).all()), rand(n, n))


@example(aten.equal, aten.allclose)
def comparison(op, n):
    return Call(lambda a, b: a + op(a, b), rand(n, n), rand(n, n))


@example(aten._assert_async)
def assertion(op, n):
    message = ["not finite"] if op is aten._assert_async.msg else []
    return Call(lambda x: op(torch.isfinite(x).all(), *message) or x, rand(n, n))
