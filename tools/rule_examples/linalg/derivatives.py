import torch
from torch.func import grad

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.differentiated import tangent_of


def _gradient_of_tangent(function, n):
    def regular(x):
        return function(x.tanh() / n + torch.eye(n, dtype=x.dtype))

    push = tangent_of(regular, rand(n, n)).function
    return Call(grad(lambda x: push(x).sum()), rand(n, n))


@example(aten.linalg_solve.default, aten.linalg_solve_ex.default)
def solution_curvature(op, n):
    b = rand(n, 2)
    return _gradient_of_tangent(lambda a: op(a, b)[0], n)


@example(aten.det.default, aten.linalg_det.default, aten.logdet)
def determinant_curvature(op, n):
    return _gradient_of_tangent(op, n)


@example(aten.slogdet.default, aten.linalg_slogdet.default)
def logarithm_curvature(op, n):
    return _gradient_of_tangent(lambda a: op(a)[1], n)
