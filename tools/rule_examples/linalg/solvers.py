import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


def well_conditioned(n):
    return rand(n, n) + 2 * n * torch.eye(n)


@example(aten.linalg_lu)
def wide(op, n):
    return Call(op, rand(n, n + 1))


@example(aten._linalg_eigvals)
def square(op, n):
    return Call(op, rand(n // 4 + 2, n // 4 + 2))


@example(aten.linalg_cond.p_str)
def frobenius(op, n):
    return Call(op, well_conditioned(n), "fro")


@example(aten.vander)
def powers(op, n):
    return Call(op, rand(n).tanh())


@example(aten.chain_matmul)
def three_factors(op, n):
    return Call(op, [rand(n, 2), rand(2, n), rand(n, n)])


@example(aten.linalg_tensorsolve)
def matrix_unknown(op, n):
    return Call(op, well_conditioned(n).view(n, 2, n // 2), rand(n))


@example(aten.lu_solve)
def from_lu(op, n):
    return Call(op, rand(2, n, 3), *torch.linalg.lu_factor(well_conditioned(n).flip(0)))


@example(aten.linalg_lu_solve.default)
def from_factors(op, n):
    return Call(op, *torch.linalg.lu_factor(well_conditioned(n).flip(0)), rand(2, n, 3))


@example(aten.linalg_ldl_solve)
def from_ldl(op, n):
    a = well_conditioned(n)
    return Call(op, *torch.linalg.ldl_factor(a + a.T), rand(2, n, 3))


@example(aten.ormqr)
def from_the_left(op, n):
    return Call(op, *torch.geqrf(rand(n, n // 2)), rand(n, 3))


@example(aten.ormqr)
def from_the_right(op, n):
    return Call(op, *torch.geqrf(rand(2, n, n // 2)), rand(2, 3, n), False, True)


@example(aten.lu_unpack.default)
def triangles_alone(op, n):
    pivots = torch.arange(1, n + 1, dtype=torch.int32)
    return Call(lambda factors: op(factors, pivots, True, False), rand(n, n))
