import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


def points(n):
    return rand(n, n // 8 + 2), rand(n + 1, n // 8 + 2)


@example(aten._cdist_forward)
def direct(op, n):
    return Call(op, *points(n), 1.0, None)


@example(aten._euclidean_dist)
def by_matmul(op, n):
    return Call(op, *points(n))


@example(aten._cdist_backward)
def backward(op, n):
    x1, x2 = points(n)
    return Call(op, rand(n, n + 1), x1, x2, 2.0, torch.cdist(x1, x2))


@example(aten.cdist)
def one_gradient(op, n):
    def loss(x1, x2):
        return torch.cdist(x1, x2, compute_mode="use_mm_for_euclid_dist").square().sum()

    return Call(torch.func.grad(loss), *points(n))


@example(aten.pdist, aten._pdist_forward)
def within(op, n):
    return Call(op, points(n)[0], 2.0)


@example(aten._pdist_backward)
def within_backward(op, n):
    x = points(n)[0]
    dist = torch.pdist(x)
    return Call(op, rand(len(dist)), x, 2.0, dist)
