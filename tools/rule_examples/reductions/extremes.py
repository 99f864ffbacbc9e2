from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.min.dim, aten.max.dim)
def of_rows(op, n):
    return Call(op, rand(n, n + 16), -1)


@example(aten.min.dim, aten.max.dim)
def of_columns(op, n):
    return Call(op, rand(n, n + 16), 0, True)


@example(aten.value_selecting_reduction_backward)
def one_per_row(op, n):
    return Call(op, rand(n), 1, rand(n, n).argmax(1), [n, n], False)
