import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten._conj_physical, aten._neg_view)
def complex_matrix(op, n):
    return Call(op, rand(n, n, dtype=torch.complex128))


@example(aten.isclose)
def loosely(op, n):
    return Call(op, rand(n, n), rand(n), 0.5, 0.5)


@example(aten._add_relu.Tensor, aten.mish_backward)
def binary(op, n):
    return Call(op, rand(n, n), rand(n, n))


@example(aten._add_relu.Scalar, aten.subtract.Scalar)
def with_number(op, n):
    return Call(op, rand(n, n), 0.5)


@example(aten.glu_jvp)
def glu_tangent(op, n):
    return Call(op, rand(n, n // 2), rand(n, n), rand(n, n), -1)


@example(aten.glu_backward_jvp)
def glu_gradient_tangent(op, n):
    return Call(op, rand(n, n), rand(n // 2, n), rand(n, n), rand(n // 2, n), rand(n, n), 0)
