from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.mm.default)
def column_by_row(op, n):
    return Call(op, rand(n, 1), rand(1, n + 1))
