import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.differentiated import tangent_of


@example(aten.bincount)
def weighted_counts(op, n):
    return Call(op, torch.randint(n, (n * n,)), rand(n * n), n + 1)


@example(aten.bincount)
def counts(op, n):
    return Call(op, torch.randint(n, (n * n,)), None, n + 1)


@example(aten.histc)
def fixed_range(op, n):
    return Call(op, rand(n, n), 16, -1, 2)


@example(aten.histc, aten.histogram.bin_ct)
def own_range(op, n):
    return Call(op, rand(n, n), 16)


@example(aten.histogram.bins_tensor)
def given_edges(op, n):
    edges = torch.tensor([-8, -2, -0.5, 0.1, 0.3, 1], dtype=torch.float64)
    return Call(op, rand(n, n), edges, weight=rand(n, n).abs(), density=True)


@example(aten.quantile.scalar, aten.nanquantile.scalar)
def one_quantile(op, n):
    return Call(op, rand(n, n), 0.3, 1)


@example(aten.quantile.default, aten.nanquantile.default)
def several_quantiles(op, n):
    return Call(op, rand(n, n), torch.tensor([0.1, 0.5, 1], dtype=torch.float64), 0, True)


@example(aten.quantile.scalar, aten.nanquantile.scalar)
def functionalized_tangent(op, n):
    push = tangent_of(lambda x: op(x, 0.3, -1)).function
    return Call(torch.func.functionalize(push), rand(n, n))
