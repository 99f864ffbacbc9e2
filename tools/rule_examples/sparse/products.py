import functools
import warnings

import torch
from torch.func import grad

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


def _matrix(n, layout=torch.sparse_csr):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the layout is in beta.
        return (rand(n, n) * (torch.rand(n, n) < 2 / n)).to_sparse(layout=layout)


def _gradient(function, *args):
    return Call(grad(lambda *xs: function(*xs).sin().sum()), *args)


@example(aten.mm.default, aten._sparse_mm.default)
def shared_coo(op, n):
    return Call(functools.partial(op, _matrix(n, torch.sparse_coo)), rand(n, n))


@example(aten.mv)
def shared_coo_by_vector(op, n):
    return Call(functools.partial(op, _matrix(n * n, torch.sparse_coo)), rand(n * n))


@example(aten.mm.default, aten._sparse_mm.default, aten.matmul, aten.linear)
def through_csr(op, n):
    return _gradient(functools.partial(op, _matrix(n)), rand(n, n))


@example(aten.mv)
def through_csr_by_vector(op, n):
    return _gradient(functools.partial(op, _matrix(n)), rand(n))


@example(aten._sparse_addmm)
def added_to_shared_coo(op, n):
    a = _matrix(n, torch.sparse_coo)
    return Call(lambda x, addend: op(addend, a, x, beta=2, alpha=3), rand(n, n), rand(n, n))


@example(aten._sparse_addmm, aten.addmm.default, aten.addmv)
def added_through_csr(op, n):
    a, shape = _matrix(n), (n,) if op is aten.addmv.default else (n, n)
    return _gradient(lambda x, addend: op(addend, a, x, beta=2), rand(*shape), rand(*shape))


@example(aten._sparse_mm.reduce, aten._sparse_mm_reduce_impl)
def largest_neighbour(op, n):
    a = _matrix(n)
    return Call(lambda x: torch.sparse.mm(a, x, "amax"), rand(n, n))


@example(aten._sparse_mm.reduce)
def through_largest_neighbour(op, n):
    a = _matrix(n)
    return _gradient(lambda x: op(a, x, "amax"), rand(n, n))


@example(aten._sparse_mm_reduce_impl_backward)
def back_to_neighbours(op, n):
    a, none = _matrix(n), torch.empty(0, dtype=torch.int64)
    return Call(lambda g, x: op(a, g, x, "mean", none, [False, True])[1], rand(n, n), rand(n, n))


@example(aten.sparse_dim, aten.dense_dim)
def count_of_dims(op, n):
    return Call(lambda x: x + op(x), rand(n, n))
