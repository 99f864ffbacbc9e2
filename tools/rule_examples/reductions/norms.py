import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.differentiated import tangent_of


@example(aten.hash_tensor)
def by_row(op, n):
    return Call(lambda x: op(x, [-1], keepdim=True).long(), rand(n, n))


@example(aten.count_nonzero.default)
def positive_entries(op, n):
    return Call(op, rand(n, n).relu())


@example(aten.norm.ScalarOpt_dim_dtype, aten.linalg__powsum)
def by_column(op, n):
    return Call(op, rand(n, n, dtype=torch.float32), 2, [0], False, dtype=torch.float64)


@example(aten.norm.ScalarOpt_dtype)
def whole(op, n):
    return Call(op, rand(n, n, dtype=torch.float32), 1, dtype=torch.float64)


@example(aten.renorm, aten.renorm_)
def some_columns(op, n):
    return Call(op, rand(n, n), 2, 1, 0.8 * n**0.5)


@example(aten.renorm, aten.renorm_)
def tangent_in_half_precision(op, n):
    return tangent_of(lambda x: op(x.half(), 2, 1, 0.8 * n**0.5), rand(n, n))
