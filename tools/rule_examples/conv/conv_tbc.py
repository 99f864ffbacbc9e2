from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.conv_tbc)
def padded(op, n):
    return Call(op, rand(n, 2, n // 2), rand(3, n // 2, 3), rand(3), 1)


@example(aten.conv_tbc_backward)
def all_gradients(op, n):
    return Call(op, rand(n, 2, 4), rand(n, 2, n // 2), rand(3, n // 2, 4), rand(4), 1)
