import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


def matrix(n):
    return rand(n // 8 + 3, n // 8 + 2)


def tolerance(value):
    return torch.tensor(value, dtype=torch.float64)


@example(aten.linalg_pinv.atol_rtol_tensor)
def empty(op, n):
    return Call(lambda x, rtol: op(x, rtol=rtol), rand(n, 0), tolerance(0.1))


@example(aten.linalg_pinv.rcond_tensor, aten.linalg_matrix_rank.tol_tensor)
def one_tolerance(op, n):
    return Call(op, matrix(n), tolerance(0.9))


@example(aten.linalg_matrix_rank.default)
def fixed_tolerance(op, n):
    return Call(op, matrix(n), 0.9)


@example(aten.linalg_matrix_rank.atol_rtol_tensor)
def two_tolerances(op, n):
    def rank(x, atol, rtol):
        return op(x, atol=atol, rtol=rtol)

    return Call(rank, matrix(n), tolerance(0.9), tolerance(0.5))
