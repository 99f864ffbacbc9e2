import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.indexing.calls import distinct, flags, places


@example(aten.nonzero.default, aten.where.default, aten.nonzero_numpy, aten.argwhere)
def coordinates(op, n):
    return Call(op, flags(n, n))


@example(aten.index.Tensor)
def by_mask(op, n):
    return Call(lambda x, mask: x[:, mask], rand(n, n), distinct(n, n) < n // 2)


@example(aten.masked_select.default)
def by_broadcast_mask(op, n):
    return Call(op, rand(n, n), distinct(n, n) < n // 2)


@example(aten._unique.default, aten._unique2.default)
def of_elements(op, n):
    wanted = [True] * (1 + (op is aten._unique2.default))
    return Call(op, places(n, n, n), True, *wanted)


@example(aten.unique_consecutive.default)
def of_neighbours(op, n):
    return Call(
        lambda x: op(x.repeat_interleave(2, 1), True, True), rand(n, n).argsort(1) + rand(n, n)
    )


@example(aten.unique_dim.default)
def of_rows(op, n):
    return Call(lambda x: op(torch.cat([x, x[:2]]), 0, True, True, True), rand(n, n))


@example(aten.unique_dim_consecutive.default)
def of_neighbouring_rows(op, n):
    return Call(lambda x: op(x.repeat_interleave(2, 1), 1, True, True), rand(n, n))
