import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.embedding)
def look_up(op, n):
    return Call(op, rand(n, n), torch.randint(n, (2, n // 2)), 0)


@example(aten.embedding_dense_backward)
def table_gradient(op, n):
    return Call(op, rand(n, n), torch.randint(n, (n,)), n, 1, True)


@example(aten.embedding_renorm_)
def renorm(op, n):
    return Call(op, rand(n, n), torch.randint(n, (n // 2,)), 1.0, 2.0)


@example(aten.embedding_renorm_)
def renorm_shared_table(op, n):
    table = rand(n, n)
    return Call(lambda words: op(table.clone(), words, 1.0, 2.0)[words], torch.randint(n, (n,)))
