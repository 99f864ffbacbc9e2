import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


def points(n):
    return rand(n * n // 2, 2)


@example(aten.histogramdd.default, aten._histogramdd_bin_edges, aten._histogramdd_from_bin_cts)
def equal_bins(op, n):
    return Call(op, points(n), [3, 4], weight=rand(n * n // 2).exp(), density=True)


@example(aten.histogramdd.int_bins)
def fixed_range(op, n):
    return Call(op, points(n), 3, range=[-1, 1, -2, 0.5])


@example(aten.histogramdd.TensorList_bins, aten._histogramdd_from_bin_tensors)
def given_edges(op, n):
    # Far apart, so that they stay in order when they are varied.
    edges = torch.tensor([-1.5, -0.4, 0.1, 1.0], dtype=torch.float64)
    return Call(op, points(n), [edges, edges[1:].clone()])
