from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.conv_tbc)
def padded(op, n):
    return Call(op, rand(n, 2, n // 2), rand(3, n // 2, 3), rand(3), 1)
