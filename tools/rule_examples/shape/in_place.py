from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.tril_, aten.triu_)
def triangle(op, n):
    return Call(op, rand(n, n))


@example(aten.fill_diagonal_)
def square(op, n):
    return Call(op, rand(n, n), 2)


@example(aten.fill_diagonal_)
def wrapped(op, n):
    return Call(op, rand(2 * n + 1, n // 2), 2, True)
