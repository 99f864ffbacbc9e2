from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.bilinear)
def layer(op, n):
    bias = rand(3)
    return Call(lambda *xs: op(*xs, bias), rand(2, 3, n), rand(2, 3, n // 2), rand(3, n, n // 2))


@example(aten._trilinear)
def weight_gradient(op, n):
    return Call(op, rand(5, n), rand(5, 3), rand(5, n // 2), [1, 3], [2, 3], [1, 2], [0])
