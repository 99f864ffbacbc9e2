from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.exp.default, aten.tanh.default)
def matrix(op, n):
    return Call(op, rand(n, n))


@example(aten.logsumexp.default)
def of_rows(op, n):
    return Call(op, rand(n, n), [-1])
