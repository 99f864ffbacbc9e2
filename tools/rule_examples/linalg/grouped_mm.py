import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example

GROUPS = 3


def _dense(op):
    """The kernel takes few layouts, and the checks try many."""
    return lambda a, b, *offs: op(a.contiguous(), b.contiguous(), *offs)


def _routed(op, length):
    """Each slice's own offsets, the last of which is ``length``."""

    def product(a, b, scores):
        counts = torch.nn.functional.one_hot(scores.argmax(-1), GROUPS).sum(0)
        return _dense(op)(a, b, counts.cumsum(0).int())

    return product, torch.randn(length, GROUPS)


@example(aten._grouped_mm)
def groups_of_rows(op, n):
    product, scores = _routed(op, n + 1)
    return Call(product, torch.randn(n + 1, n), torch.randn(GROUPS, n, 8), scores)


@example(aten._grouped_mm)
def groups_of_columns(op, n):
    product, scores = _routed(op, 8)
    return Call(product, torch.randn(GROUPS, n + 1, n), torch.randn(n, 8), scores)


@example(aten._grouped_mm)
def groups_of_terms(op, n):
    product, scores = _routed(op, n)
    return Call(product, torch.randn(n + 1, n), torch.randn(n, 8), scores)


@example(aten._grouped_mm)
def equal_groups(op, n):
    return Call(_dense(op), torch.randn(GROUPS, n + 1, n), torch.randn(GROUPS, n, 8))
